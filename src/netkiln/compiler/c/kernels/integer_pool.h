/* Max and average pooling of bytes. window.h has the operands; an average has a fourth, a multiplier and a shift for
 * each divisor.
 */
#ifndef NK_INTEGER_POOL_H
#define NK_INTEGER_POOL_H

#include "rescale.h"
#include "window.h"

typedef struct {
    nk_pooling pooling;
    nk_rescaling rescaling;
    int zero; /* of the input */
} nk_integer_pool_layer;

NK_INLINE void nk_largest_bytes(const nk_pooling *p, uint8_t *to, const uint8_t *in, int y, int x) {
    const nk_range rows = nk_taps_down(p, y, 0, 0), columns = nk_taps_across(p, x, 0, 0);
    const int taps = nk_clamps_taps(p) * p->window.kernel_h * p->window.kernel_w;
    /* Two overlapping runs of a power of two are quicker than one of an odd length. */
    const int count = NK_MIN(p->in.c >= 64 ? 64 : p->in.c >= 32 ? 32 : p->in.c >= 16 ? 16 : p->in.c >= 8 ? 8 : p->in.c, NK_BYTES);
    NK_ROLLED for (ptrdiff_t at = 0; at < p->in.c; at += count) {
        const ptrdiff_t c = NK_MIN(at, p->in.c - count);
        nk_bytes result = nk_splat_byte(0);
        NK_UNROLL for (int tap = 0; tap < taps; tap++) result = nk_max_bytes(result, nk_load_bytes(in + nk_clamped_tap(p, y, x, tap) + c, count));
        for (int ky = rows.first; !taps && ky < rows.last; ky++)
            for (int kx = columns.first; kx < columns.last; kx++)
                result = nk_max_bytes(result, nk_load_bytes(in + nk_tap_at(&p->window, y, x, ky, kx, p->in.row, p->in.pixel) + c, count));
        nk_store_bytes(to + c, result, 0, count);
    }
}

/* Sums and indices need 32 bits a lane. */
NK_INLINE void nk_pool_lanes(const nk_integer_pool_layer *l, const nk_task *task, uint8_t *to, int y, int x) {
    const nk_pooling *p = &l->pooling;
    const uint8_t *const in = (const uint8_t *)task->operand[1];
    const nk_range rows = nk_taps_down(p, y, 0, 0), columns = nk_taps_across(p, x, 0, 0);
    const int lanes = nk_width(p->in.c);
    NK_ROLLED for (ptrdiff_t at = 0; at < p->in.c; at += NK_LANES) {
        const ptrdiff_t c = nk_start(at, p->in.c);
        nk_ints result = nk_splat_int(0), best = nk_splat_int(nk_index_of(p, y, x, rows.first, columns.first));
        for (int ky = rows.first; ky < rows.last; ky++) {
            for (int kx = columns.first; kx < columns.last; kx++) {
                const nk_ints v = nk_widen(in + nk_tap_at(&p->window, y, x, ky, kx, p->in.row, p->in.pixel) + c, lanes);
                best = nk_choose(nk_less(result, v), nk_splat_int(nk_index_of(p, y, x, ky, kx)), best);
                result = p->average ? result + v - l->zero : nk_choose(nk_less(result, v), v, result);
            }
        }
        if (p->average) {
            const int32_t *const factor = (const int32_t *)(void *)task->operand[3] + 2 * nk_divisor(p, y, x);
            result = nk_rescale(&l->rescaling, nk_uniform_factors(&l->rescaling, factor[0], factor[1]), result);
        }
        const nk_ints values[4] = {result, result, result, result};
        nk_store_clipped(&l->rescaling, to + c, 1, lanes, values);
        if (p->indices.c) nk_store_indices(p, (int32_t *)(void *)task->operand[2], y, x, c, lanes, &best);
    }
}

NK_INLINE void nk_integer_pool(const nk_integer_pool_layer *l, const nk_task *shared) {
    const nk_task task = *shared; /* which a stored byte cannot change */
    const nk_pooling *p = &l->pooling;
    const nk_range rows = nk_share(&task, p->out.h, p->per_row);
    for (int y = rows.first; y < rows.last; y++) {
        NK_ROLLED for (int x = 0; x < p->out.w; x++) {
            uint8_t *const to = (uint8_t *)task.operand[0] + y * p->out.row + x * p->out.pixel;
            if (p->average || p->indices.c) nk_pool_lanes(l, &task, to, y, x);
            else nk_largest_bytes(p, to, (const uint8_t *)task.operand[1], y, x);
        }
    }
}

#endif
