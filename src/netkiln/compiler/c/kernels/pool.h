/* Max and average pooling of floats or bytes. Operands: output, input, int32 indices if they are wanted, and for an
 * average of bytes a multiplier and a shift for each divisor. Channels are adjacent in the first three.
 * A unit of work is an output row.
 */
#ifndef NK_POOL_H
#define NK_POOL_H

#include "access.h"

typedef struct {
    nk_image in, out;
    nk_window window;
    int average;
    int counted[4];   /* an average divides by its taps in the image and this much padding: top, left, bottom, right */
    nk_image indices; /* absent if it has no channels */
    int index_row, index_pixel; /* an index counts whole planes, then y * index_row + x * index_pixel */
    nk_rescaling rescaling;     /* for bytes, as is the input's zero point */
    int zero;
    int per_row; /* 1 in a chain */
} nk_pool_layer;

/* The taps of window `at` that lie from `low` up to `high`. A side that none of the `windows` crosses is constant. */
NK_INLINE nk_range nk_within(int at, int windows, int kernel, int stride, int dilation, int pad, int low, int high) {
    const int start = at * stride - pad, reach = (windows - 1) * stride - pad + (kernel - 1) * dilation;
    nk_range taps = {0, kernel};
    if (-pad < low && start < low) taps.first = NK_CEIL_DIV(low - start, dilation);
    if (reach >= high) taps.last = NK_MIN(kernel, NK_CEIL_DIV(high - start, dilation));
    return taps;
}

/* The window of output pixel (y, x), and those of its taps that lie in the image. */
typedef struct {
    int y, x;
    nk_range rows, columns;
} nk_taps;

/* With `padded` 1, the image includes the counted padding. */
NK_INLINE nk_taps nk_taps_of(const nk_pool_layer *l, int y, int x, int padded) {
    const nk_window *w = &l->window;
    const int top = -padded * l->counted[0], bottom = l->in.h + padded * l->counted[2];
    const int left = -padded * l->counted[1], right = l->in.w + padded * l->counted[3];
    return (nk_taps){y, x, nk_within(y, l->out.h, w->kernel_h, w->stride_h, w->dilation_h, w->pad_top, top, bottom),
                     nk_within(x, l->out.w, w->kernel_w, w->stride_w, w->dilation_w, w->pad_left, left, right)};
}

#define NK_EACH_TAP(t) \
    for (int ky = t.rows.first; ky < t.rows.last; ky++) for (int kx = t.columns.first; kx < t.columns.last; kx++)

NK_INLINE int nk_divisor(const nk_pool_layer *l, nk_taps t) {
    t = nk_taps_of(l, t.y, t.x, 1);
    return NK_MAX(t.rows.last - t.rows.first, 0) * NK_MAX(t.columns.last - t.columns.first, 0);
}

/* Where tap (ky, kx) is in the input; or with `as_index`, its index within a plane. */
NK_INLINE ptrdiff_t nk_tap(const nk_pool_layer *l, nk_taps t, int ky, int kx, int as_index) {
    const nk_window *w = &l->window;
    return (t.y * w->stride_h - w->pad_top + ky * w->dilation_h) * (as_index ? l->index_row : l->in.row)
         + (t.x * w->stride_w - w->pad_left + kx * w->dilation_w) * (as_index ? l->index_pixel : l->in.pixel);
}

/* A small window's maximum is taken over all its taps, those outside moved onto the edge, so that its loops unroll. */
NK_INLINE int nk_clamped_taps(const nk_pool_layer *l) {
    const int taps = l->window.kernel_h * l->window.kernel_w, dilation = l->window.dilation_h * l->window.dilation_w;
    return !l->average && !l->indices.c && dilation == 1 && taps <= 9 ? taps : 0;
}

NK_INLINE ptrdiff_t nk_clamped_tap(const nk_pool_layer *l, nk_taps t, int tap) {
    const int ky = NK_MIN(NK_MAX(tap / l->window.kernel_w, t.rows.first), t.rows.last - 1);
    return nk_tap(l, t, ky, NK_MIN(NK_MAX(tap % l->window.kernel_w, t.columns.first), t.columns.last - 1), 0);
}

/* `found` holds a vector of indices within a plane, for the channels from `c`. */
NK_INLINE void nk_put_indices(const nk_pool_layer *l, const nk_task *task, nk_taps t, ptrdiff_t c, const void *found) {
    int32_t within[NK_LANES], *const to = (int32_t *)(void *)task->operand[2];
    memcpy(within, found, sizeof within);
    for (int i = 0; i < nk_width(l->in.c); i++) within[i] += (task->item * l->in.c + (int)c + i) * (l->in.h * l->in.w);
    memcpy(to + t.y * l->indices.row + t.x * l->indices.pixel + c, within, sizeof *to * (size_t)nk_width(l->in.c));
}

NK_INLINE void nk_pool_floats(const nk_pool_layer *l, const nk_task *task, nk_taps t, ptrdiff_t to) {
    const char *const in = task->operand[1];
    const int lanes = nk_width(l->in.c);
    NK_ROLLED for (ptrdiff_t at = 0; at < l->in.c; at += NK_LANES) {
        const ptrdiff_t c = nk_start(at, l->in.c);
        nk_vec result = nk_splat(l->average ? 0.0f : -INFINITY);
        /* Indices are only chosen between, so their bits can travel as floats. */
        nk_vec best = nk_splat(nk_from_bits((uint32_t)nk_tap(l, t, t.rows.first, t.columns.first, 1)));
        NK_UNROLL for (int tap = 0; tap < nk_clamped_taps(l); tap++)
            result = nk_max(result, nk_load(l->in.type, in, nk_clamped_tap(l, t, tap) + c, 1, lanes));
        if (!nk_clamped_taps(l)) NK_EACH_TAP(t) {
            const nk_vec v = nk_load(l->in.type, in, nk_tap(l, t, ky, kx, 0) + c, 1, lanes);
            best = nk_if_less(result, v, nk_splat(nk_from_bits((uint32_t)nk_tap(l, t, ky, kx, 1))), best);
            result = l->average ? nk_add(result, v) : nk_max(result, v);
        }
        if (l->average) result = nk_mul(result, nk_splat(1.0f / (float)NK_MAX(nk_divisor(l, t), 1)));
        nk_store(l->out.type, task->operand[0], to + c, 1, lanes, result);
        if (l->indices.c) nk_put_indices(l, task, t, c, &best);
    }
}

#ifdef NK_HALF_VECTOR_H
NK_INLINE void nk_largest_halves(const nk_pool_layer *l, const nk_task *task, nk_taps t, ptrdiff_t to) {
    const char *const in = task->operand[1];
    const int lanes = NK_MIN(l->in.c, NK_HALF_LANES);
    NK_ROLLED for (ptrdiff_t at = 0; at < l->in.c; at += NK_HALF_LANES) {
        const ptrdiff_t c = nk_start_of(NK_HALF_LANES, at, l->in.c);
        nk_halves result = nk_half_splat(-INFINITY);
        NK_UNROLL for (int tap = 0; tap < nk_clamped_taps(l); tap++)
            result = nk_half_max(result, nk_half_load(in, nk_clamped_tap(l, t, tap) + c, lanes));
        if (!nk_clamped_taps(l))
            NK_EACH_TAP(t) result = nk_half_max(result, nk_half_load(in, nk_tap(l, t, ky, kx, 0) + c, lanes));
        nk_half_store(task->operand[0], to + c, lanes, result);
    }
}
#endif

#ifdef NK_INTEGER_H
#include "rescale.h"

NK_INLINE void nk_largest_bytes(const nk_pool_layer *l, const nk_task *task, nk_taps t, ptrdiff_t to) {
    const uint8_t *const in = (const uint8_t *)task->operand[1];
    /* Two overlapping runs of a power of two are quicker than one of an odd length. */
    const int n = l->in.c, count = NK_MIN(n >= 64 ? 64 : n >= 32 ? 32 : n >= 16 ? 16 : n >= 8 ? 8 : n, NK_BYTES);
    NK_ROLLED for (ptrdiff_t at = 0; at < n; at += count) {
        const ptrdiff_t c = NK_MIN(at, n - count);
        nk_bytes result = nk_splat_byte(0);
        NK_UNROLL for (int tap = 0; tap < nk_clamped_taps(l); tap++)
            result = nk_max_bytes(result, nk_load_bytes(in + nk_clamped_tap(l, t, tap) + c, count));
        if (!nk_clamped_taps(l))
            NK_EACH_TAP(t) result = nk_max_bytes(result, nk_load_bytes(in + nk_tap(l, t, ky, kx, 0) + c, count));
        nk_store_bytes((uint8_t *)task->operand[0] + to + c, result, 0, count);
    }
}

/* Sums and indices need 32 bits a lane. */
NK_INLINE void nk_pool_bytes(const nk_pool_layer *l, const nk_task *task, nk_taps t, ptrdiff_t to) {
    const int lanes = nk_width(l->in.c);
    NK_ROLLED for (ptrdiff_t at = 0; at < l->in.c; at += NK_LANES) {
        const ptrdiff_t c = nk_start(at, l->in.c);
        nk_ints result = nk_splat_int(0), best = nk_splat_int((int32_t)nk_tap(l, t, t.rows.first, t.columns.first, 1));
        NK_EACH_TAP(t) {
            const nk_ints v = nk_widen((const uint8_t *)task->operand[1] + nk_tap(l, t, ky, kx, 0) + c, lanes);
            best = nk_choose(nk_less(result, v), nk_splat_int((int32_t)nk_tap(l, t, ky, kx, 1)), best);
            result = l->average ? result + v - l->zero : nk_choose(nk_less(result, v), v, result);
        }
        if (l->average) {
            const int32_t *const factor = (const int32_t *)(void *)task->operand[3] + 2 * nk_divisor(l, t);
            result = nk_rescale(&l->rescaling, nk_uniform_factors(&l->rescaling, factor[0], factor[1]), result);
        }
        const nk_ints values[4] = {result, result, result, result};
        nk_store_clipped(&l->rescaling, (uint8_t *)task->operand[0] + to + c, 1, lanes, values);
        if (l->indices.c) nk_put_indices(l, task, t, c, &best);
    }
}
#endif

NK_INLINE void nk_pool(const nk_pool_layer *l, const nk_task *shared) {
    const nk_task task = *shared; /* which a store cannot change */
    const nk_range rows = nk_share(&task, l->out.h, l->per_row);
    for (int y = rows.first; y < rows.last; y++) {
        NK_ROLLED for (int x = 0; x < l->out.w; x++) {
            const ptrdiff_t to = y * l->out.row + x * l->out.pixel;
#ifdef NK_HALF_VECTOR_H
            if (l->in.type == NK_FLOAT16 && l->out.type == NK_FLOAT16 && !l->average && !l->indices.c) {
                nk_largest_halves(l, &task, nk_taps_of(l, y, x, 0), to);
                continue;
            }
#endif
            if (l->in.type != NK_UINT8) nk_pool_floats(l, &task, nk_taps_of(l, y, x, 0), to);
#ifdef NK_INTEGER_H
            else if (l->average || l->indices.c) nk_pool_bytes(l, &task, nk_taps_of(l, y, x, 0), to);
            else nk_largest_bytes(l, &task, nk_taps_of(l, y, x, 0), to);
#endif
        }
    }
}

#endif
