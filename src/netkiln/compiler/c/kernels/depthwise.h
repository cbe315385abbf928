/* Depthwise convolution of floats. Weights are packed as [vector of channels][kernel row][kernel column][lane].
 * The output may have several pixels as one, to fill a vector; its window then strides by that many. */
#ifndef NK_DEPTHWISE_H
#define NK_DEPTHWISE_H

#include "epilogue.h"
#include "spans.h"

typedef struct {
    nk_spans spans;
    nk_epilogue epilogue;
} nk_depthwise_layer;

/* The vector whose pixels start at `column`, in a row that is given from column `first`. Those outside it are zero. */
NK_INLINE nk_vec nk_load_clipped(const nk_spans *s, const char *row, int first, int column) {
    const int begin = NK_MAX(column, 0), end = NK_MIN(column + nk_joined(s), s->in.w);
    float lanes[NK_LANES] = {0};
    memcpy(lanes + (begin - column) * s->in.c, row + (begin - first) * s->in.c * (int)sizeof(float), sizeof(float) * (size_t)((end - begin) * s->in.c));
    return nk_load_floats(lanes);
}

/* Adds one row of the window, for `count` pixels whose windows start at column `left`. */
NK_INLINE void nk_depthwise_row(const nk_spans *s, const char *row, const char *weights, int left, int count, int clipped, nk_vec sums[NK_MAX_ROWS]) {
    const nk_window *window = &s->window;
    const int first = clipped ? NK_MIN(NK_MAX(left, 0), s->in.w - 1) : left;
    row += first * s->in.pixel * nk_size(s->in.type);
    NK_HOLD(row);
    NK_UNROLL for (int kx = 0; kx < window->kernel_w; kx++) {
        const nk_vec w = nk_load(s->weight_type, weights, kx * NK_LANES, 1, NK_LANES);
        NK_UNROLL for (int p = 0; p < count; p++) {
            const int column = left + p * window->stride_w + kx * window->dilation_w;
            if (clipped && (column <= -nk_joined(s) || column >= s->in.w)) continue;
            nk_vec value = clipped && (column < 0 || column > s->in.w - nk_joined(s))
                               ? nk_load_clipped(s, row, first, column)
                               : nk_load(s->in.type, row, (column - first) * s->in.pixel, 1, nk_width(s->out.c));
            /* Neighbouring windows share it. */
            if (NK_LANES == 16) NK_HOLD_VECTOR(value);
            sums[p] = nk_fma(value, w, sums[p]);
        }
    }
}

/* Computes `count` pixels from (y, x). With `clipped`, columns are tested against the image's edges. */
NK_INLINE void nk_depthwise_span(const nk_depthwise_layer *l, nk_conv_operands o, int y, int x, int count, int clipped) {
    const nk_spans *s = &l->spans;
    const nk_window *window = &s->window;
    const int top = y * window->stride_h - window->pad_top, left = x * window->stride_w - window->pad_left;
    const int lanes = nk_width(s->out.c), taps = window->kernel_h * window->kernel_w;
    const int first = top < 0 ? NK_CEIL_DIV(-top, window->dilation_h) : 0;
    const int last = NK_MIN(window->kernel_h, NK_CEIL_DIV(s->in.h - top, window->dilation_h));

    NK_ROLLED for (ptrdiff_t at = 0; at < s->out.c; at += NK_LANES) {
        const ptrdiff_t c = nk_start(at, s->out.c);
        nk_vec sums[NK_MAX_ROWS];
        NK_UNROLL for (int p = 0; p < count; p++) sums[p] = nk_splat(0.0f);
        NK_ROLLED for (ptrdiff_t ky = first; ky < last; ky++) {
            const char *weights = o.weights + (at * taps + ky * window->kernel_w * NK_LANES) * nk_size(s->weight_type);
            nk_depthwise_row(s, o.in + ((top + ky * window->dilation_h) * s->in.row + c) * nk_size(s->in.type), weights, left, count, clipped, sums);
        }
        const nk_conv_operands here = nk_operands_at(&l->epilogue, &s->out, o, y, x, c);
        const nk_vec bias = nk_bias(here, 0);
        NK_UNROLL for (int p = 0; p < count; p++) nk_finish(&l->epilogue, &s->out, here, 0, p, 0, lanes, nk_add(sums[p], bias));
    }
}

NK_INLINE void nk_depthwise(const nk_depthwise_layer *l, const nk_task *task) {
    const nk_spans *s = &l->spans;
    const nk_conv_operands o = nk_conv_operands_of(task);
    const nk_range rows = nk_share(task, s->out.h, s->per_row);
    const int last_x = nk_last_span(s);
    for (int y = rows.first; y < rows.last; y++) {
        if (last_x > 0) nk_depthwise_span(l, o, y, 0, s->span, 1);
        NK_ROLLED for (int x = s->span; x < last_x; x += s->span) nk_depthwise_span(l, o, y, x, s->span, nk_middle_is_clipped(s));
        nk_depthwise_span(l, o, y, last_x, s->out.w - last_x, 1);
    }
}

#endif
