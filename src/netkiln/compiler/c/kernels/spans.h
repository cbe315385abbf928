/* How a depthwise convolution, float or integer, is cut up. A unit of work is one output row, done in spans of
 * neighbouring pixels, which share loads. The first and last spans know their edges at compile time.
 */
#ifndef NK_SPANS_H
#define NK_SPANS_H

#include "base.h"

typedef struct {
    nk_image in, out;
    nk_window window;
    nk_type weight_type;
    int span;
    int per_row; /* 1 in a chain */
} nk_spans;

/* How many pixels the output has as one. */
NK_INLINE int nk_joined(const nk_spans *s) { return s->out.c / s->in.c; }

NK_INLINE int nk_last_span(const nk_spans *s) { return (s->out.w - 1) / s->span * s->span; }

/* Only wide padding reaches the spans between the first and the last. */
NK_INLINE int nk_middle_is_clipped(const nk_spans *s) {
    const nk_window *w = &s->window;
    const int reach = (nk_last_span(s) - 1) * w->stride_w + (w->kernel_w - 1) * w->dilation_w - w->pad_left;
    return s->span * w->stride_w < w->pad_left || reach + nk_joined(s) > s->in.w;
}

#endif
