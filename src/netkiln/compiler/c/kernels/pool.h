/* Max and average pooling of floats. window.h has the operands. */
#ifndef NK_POOL_H
#define NK_POOL_H

#include "access.h"
#include "window.h"

typedef struct {
    nk_pooling pooling;
} nk_pool_layer;

NK_INLINE void nk_pool_pixel(const nk_pooling *p, char *out, const char *in, int32_t *indices, int y, int x) {
    const nk_range rows = nk_taps_down(p, y, 0, 0), columns = nk_taps_across(p, x, 0, 0);
    const int lanes = nk_width(p->in.c), taps = nk_clamps_taps(p) * p->window.kernel_h * p->window.kernel_w;

    NK_ROLLED for (ptrdiff_t at = 0; at < p->in.c; at += NK_LANES) {
        const ptrdiff_t c = nk_start(at, p->in.c);
        nk_vec result = nk_splat(p->average ? 0.0f : -INFINITY);
        /* Indices are only chosen between, so their bits can travel as floats. */
        nk_vec best = nk_splat(nk_from_bits((uint32_t)nk_index_of(p, y, x, rows.first, columns.first)));
        NK_UNROLL for (int tap = 0; tap < taps; tap++) result = nk_max(result, nk_load(p->in.type, in, nk_clamped_tap(p, y, x, tap) + c, 1, lanes));
        for (int ky = rows.first; !taps && ky < rows.last; ky++) {
            for (int kx = columns.first; kx < columns.last; kx++) {
                const nk_vec v = nk_load(p->in.type, in, nk_tap_at(&p->window, y, x, ky, kx, p->in.row, p->in.pixel) + c, 1, lanes);
                if (p->indices.c) best = nk_if_less(result, v, nk_splat(nk_from_bits((uint32_t)nk_index_of(p, y, x, ky, kx))), best);
                result = p->average ? nk_add(result, v) : nk_max(result, v);
            }
        }
        if (p->average) result = nk_mul(result, nk_splat(1.0f / (float)NK_MAX(nk_divisor(p, y, x), 1)));
        nk_store(p->out.type, out, y * p->out.row + x * p->out.pixel + c, 1, lanes, result);
        if (p->indices.c) nk_store_indices(p, indices, y, x, c, lanes, &best);
    }
}

NK_INLINE void nk_pool(const nk_pool_layer *l, const nk_task *task) {
    char *const out = task->operand[0];
    const char *const in = task->operand[1];
    int32_t *const indices = (int32_t *)(void *)task->operand[2];
    const nk_range rows = nk_share(task, l->pooling.out.h, l->pooling.per_row);
    for (int y = rows.first; y < rows.last; y++)
        NK_ROLLED for (int x = 0; x < l->pooling.out.w; x++) nk_pool_pixel(&l->pooling, out, in, indices, y, x);
}

#endif
