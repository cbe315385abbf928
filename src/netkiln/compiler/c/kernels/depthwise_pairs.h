/* Depthwise convolution of floats, two output rows at a time, so that each input is loaded once for both. Operands,
 * weights and results are those of depthwise.h. It needs 32 registers, a whole vector of channels, and a window that is
 * higher than its stride and has no dilation.
 *
 * A unit of work is a pair of rows. The last span of a row is moved back to end with it.
 */
#include "float.h"

#define NK_WIDEST_PAIR 7 /* columns of the window */

typedef struct {
    NK_CONVOLUTION;
    int span; /* pixels at a time, at most NK_MAX_ROWS */
} nk_depthwise_pairs_layer;

/* Adds row `i` of the input under a pair, whose corner is given, to the pair's output rows in `rows`. */
NK_INLINE void nk_add_shared_row(const nk_depthwise_pairs_layer *l, nk_operands o, nk_point corner, ptrdiff_t i,
                                 nk_range rows, nk_vec sums[2][NK_MAX_ROWS]) {
    const nk_window *w = &l->window;
    const int last_left = (l->out.w - l->span) * w->stride_w - w->pad_left;
    /* A chain holds no row below the last one that an output needs. */
    const int height = NK_MAX(0, NK_MIN(l->in.h, (l->out.h - 1) * w->stride_h + w->kernel_h - w->pad_top));
    if ((size_t)(corner.y + i) >= (size_t)height) return;
    nk_vec weights[2][NK_WIDEST_PAIR];
    NK_UNROLL for (int r = rows.first; r < rows.last; r++) {
        NK_UNROLL for (int kx = 0; kx < w->kernel_w; kx++) {
            const ptrdiff_t tap = (i - r * w->stride_h) * w->kernel_w + kx;
            weights[r][kx] = nk_load(l->weight_type, o.weights, tap * NK_LANES, 1, NK_LANES);
        }
    }
    /* The row may start in the padding, where no pointer may point. */
    uintptr_t row = (uintptr_t)o.in + (uintptr_t)((nk_offset(&l->in, corner) + i * l->in.row) * nk_size(l->in.type));
    NK_HOLD(row);
    NK_UNROLL for (int j = 0; j < w->kernel_w + (l->span - 1) * w->stride_w; j++) {
        /* Only the first and the last few columns can be outside. The others need no test. */
        if ((j < w->pad_left && corner.x + j < 0) || (last_left + j >= l->in.w && corner.x + j >= l->in.w)) continue;
        const uintptr_t pixel = row + (uintptr_t)(j * l->in.pixel * nk_size(l->in.type));
        nk_vec value = nk_load(l->in.type, (const void *)pixel, 0, 1, NK_LANES);
        NK_HOLD_VECTOR(value);
        NK_UNROLL for (int kx = 0; kx < w->kernel_w; kx++) {
            const int p = (j - kx) / w->stride_w;
            if (kx > j || (j - kx) % w->stride_w || p >= l->span) continue;
            if (rows.first == 0) sums[0][p] = nk_add_product(sums[0][p], value, weights[0][kx], 2);
            if (rows.last == 2) sums[1][p] = nk_add_product(sums[1][p], value, weights[1][kx], 2);
        }
    }
}

NK_INLINE void nk_pair_of_spans(const nk_depthwise_pairs_layer *l, nk_operands o, int y, int x) {
    const nk_window *w = &l->window;
    const nk_point corner = {y * w->stride_h - w->pad_top, x * w->stride_w - w->pad_left};
    NK_ROLLED for (ptrdiff_t at = 0; at < l->out.c; at += NK_LANES) {
        const ptrdiff_t c = nk_start(at, l->out.c);
        nk_operands own = o;
        own.in += c * nk_size(l->in.type), own.weights += at * w->kernel_h * w->kernel_w * nk_size(l->weight_type);
        nk_vec sums[2][NK_MAX_ROWS];
        NK_UNROLL for (int p = 0; p < l->span; p++) sums[0][p] = sums[1][p] = nk_float_zero();
        ptrdiff_t i = 0;
        NK_ROLLED for (; i < w->stride_h; i++) nk_add_shared_row(l, own, corner, i, (nk_range){0, 1}, sums);
        NK_ROLLED for (; i < w->kernel_h; i++) nk_add_shared_row(l, own, corner, i, (nk_range){0, 2}, sums);
        NK_ROLLED for (; i < w->kernel_h + w->stride_h; i++)
            nk_add_shared_row(l, own, corner, i, (nk_range){1, 2}, sums);
        const nk_vec bias = nk_float_load_factors(&l->epilogue, o, c);
        /* The rows take turns in one copy of the epilogue. */
        const int end = NK_MIN(y + 2, l->out.h);
        NK_ROLLED for (nk_point first = {y, x}; first.y < end; first.y++) {
            const nk_destination to = {&first, {0, 1}, l->span, l->span, l->span, c, NK_LANES};
            nk_vec row[NK_MAX_ROWS][NK_MAX_VECTORS];
            NK_UNROLL for (int p = 0; p < l->span; p++) row[p][0] = sums[0][p], sums[0][p] = sums[1][p];
            nk_float_finish(&l->epilogue, &l->out, o, to, &bias, row);
        }
    }
}

NK_INLINE void nk_float_depthwise_pairs(const nk_depthwise_pairs_layer *l, const nk_task *task) {
    const nk_operands o = nk_operands_of(task);
    const nk_range own = nk_share(task, NK_CEIL_DIV(l->out.h, 2), l->per_row);
    const int step = l->per_row ? 1 : 2;
    NK_ROLLED for (int y = own.first * step; y < own.last * step; y += 2)
        NK_ROLLED for (int x = 0; x < l->out.w; x += l->span)
            nk_pair_of_spans(l, o, y, l->span < l->out.w ? NK_MIN(x, l->out.w - l->span) : 0);
}
