/* Depthwise convolution of an input whose channels are adjacent, defined for each arithmetic. arithmetic.h has the
 * layer and the operands. A unit of work is one output row, done in spans of neighbouring pixels, which share loads.
 * An output of float32 may have several pixels as one, to fill a vector; its window then strides by that many.
 */
#include "arithmetic.h"

/* Computes `count` pixels from (y, x). With `clipped`, columns are tested against the image's edges. */
NK_INLINE void NK_OF(span)(const nk_depthwise_layer *l, nk_operands o, int y, int x, int count, int clipped) {
    const int top = y * l->window.stride_h - l->window.pad_top, left = x * l->window.stride_w - l->window.pad_left;
    const nk_point first = {y, x};
    const int width = l->vectors * l->lanes;
    NK_ROLLED for (ptrdiff_t at = 0; at < l->out.c; at += width) {
        const ptrdiff_t c = nk_start_of(width, at, l->out.c);
        const nk_destination to = {&first, {0, 1}, count, count, count, c, NK_MIN(l->out.c, width)};
        NK_OF(sums) sums[NK_MAX_ROWS][NK_MAX_VECTORS];
        NK_EACH_SUM(count, l->vectors) sums[r][v] = NK_OF(start)(o, c + v * l->lanes);
        NK_OF(add_windows)(l, o, sums, top, left, at, count, clipped);
        NK_OF(factors) factors[NK_MAX_VECTORS];
        NK_UNROLL for (int v = 0; v < l->vectors; v++)
            factors[v] = NK_OF(load_factors)(&l->epilogue, o, c + v * l->lanes);
        NK_OF(finish)(&l->epilogue, &l->out, o, to, factors, sums);
    }
}

NK_INLINE void NK_OF(depthwise)(const nk_depthwise_layer *l, const nk_task *task) {
    const nk_operands o = nk_operands_of(task);
    const nk_window *w = &l->window;
    const nk_range rows = nk_share(task, l->out.h, l->per_row);
    /* The first and last spans know their edges at compile time. Only wide padding reaches those between them. */
    const int last = (l->out.w - 1) / l->span * l->span;
    const int reach = (last - 1) * w->stride_w + (w->kernel_w - 1) * w->dilation_w - w->pad_left + l->out.c / l->in.c;
    const int clipped = l->span * w->stride_w < w->pad_left || reach > l->in.w;
    NK_OF(begin_rows)(l, o, rows);
    for (int y = rows.first; y < rows.last; y++) {
        if (last > 0) NK_OF(span)(l, o, y, 0, l->span, 1);
        NK_ROLLED for (int x = l->span; x < last; x += l->span) NK_OF(span)(l, o, y, x, l->span, clipped);
        NK_OF(span)(l, o, y, last, l->out.w - last, 1);
    }
}
