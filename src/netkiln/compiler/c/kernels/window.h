/* What pooling of floats and of integers share: which taps of a sliding window fall inside the image, and indices.
 * Operands: output, input, int32 indices if they are wanted. A unit of work is an output row.
 */
#ifndef NK_WINDOW_H
#define NK_WINDOW_H

#include "base.h"

typedef struct {
    nk_image in, out;
    nk_window window;
    int average;
    /* An average divides by its taps inside the image and this much padding on each side. */
    int counted_top, counted_left, counted_bottom, counted_right;
    nk_image indices; /* absent if it has no channels */
    /* An index is base + channel * in.h * in.w + y * index_row + x * index_pixel. */
    int index_base, index_row, index_pixel;
    int per_row; /* 1 in a chain */
} nk_pooling;

NK_INLINE int nk_count(nk_range taps) { return taps.last - taps.first; }

/* The taps of window `at`, out of `windows`, that lie from `low` up to `high`. A side that no window crosses is constant. */
NK_INLINE nk_range nk_taps_within(int at, int windows, int kernel, int stride, int dilation, int pad, int low, int high) {
    const int start = at * stride - pad, reach = (windows - 1) * stride - pad + (kernel - 1) * dilation;
    nk_range taps = {0, kernel};
    if (-pad < low && start < low) taps.first = NK_CEIL_DIV(low - start, dilation);
    if (reach >= high) taps.last = NK_MIN(kernel, NK_CEIL_DIV(high - start, dilation));
    return taps;
}

/* `before` and `after` widen the image by that much padding. */
NK_INLINE nk_range nk_taps_down(const nk_pooling *p, int y, int before, int after) {
    const nk_window *w = &p->window;
    return nk_taps_within(y, p->out.h, w->kernel_h, w->stride_h, w->dilation_h, w->pad_top, -before, p->in.h + after);
}

NK_INLINE nk_range nk_taps_across(const nk_pooling *p, int x, int before, int after) {
    const nk_window *w = &p->window;
    return nk_taps_within(x, p->out.w, w->kernel_w, w->stride_w, w->dilation_w, w->pad_left, -before, p->in.w + after);
}

NK_INLINE int nk_divisor(const nk_pooling *p, int y, int x) {
    const int down = nk_count(nk_taps_down(p, y, p->counted_top, p->counted_bottom));
    return NK_MAX(down, 0) * NK_MAX(nk_count(nk_taps_across(p, x, p->counted_left, p->counted_right)), 0);
}

/* Tap (ky, kx) of window (y, x), with these steps between the input's rows and between its pixels. */
NK_INLINE ptrdiff_t nk_tap_at(const nk_window *w, int y, int x, int ky, int kx, ptrdiff_t row, ptrdiff_t pixel) {
    return (y * w->stride_h - w->pad_top + ky * w->dilation_h) * row + (x * w->stride_w - w->pad_left + kx * w->dilation_w) * pixel;
}

/* A small window's maximum is taken over all its taps, with those outside moved onto the edge, so that its loops unroll. */
NK_INLINE int nk_clamps_taps(const nk_pooling *p) {
    const nk_window *w = &p->window;
    return !p->average && !p->indices.c && w->dilation_h == 1 && w->dilation_w == 1 && w->kernel_h * w->kernel_w <= 9;
}

NK_INLINE ptrdiff_t nk_clamped_tap(const nk_pooling *p, int y, int x, int tap) {
    const nk_range rows = nk_taps_down(p, y, 0, 0), columns = nk_taps_across(p, x, 0, 0);
    const int ky = NK_MIN(NK_MAX(tap / p->window.kernel_w, rows.first), rows.last - 1);
    const int kx = NK_MIN(NK_MAX(tap % p->window.kernel_w, columns.first), columns.last - 1);
    return nk_tap_at(&p->window, y, x, ky, kx, p->in.row, p->in.pixel);
}

NK_INLINE int32_t nk_index_of(const nk_pooling *p, int y, int x, int ky, int kx) {
    return (int32_t)nk_tap_at(&p->window, y, x, ky, kx, p->index_row, p->index_pixel);
}

/* `found` holds a vector of nk_index_of, for `lanes` channels from `c`. */
NK_INLINE void nk_store_indices(const nk_pooling *p, int32_t *indices, int y, int x, ptrdiff_t c, int lanes, const void *found) {
    int32_t within[NK_LANES];
    memcpy(within, found, sizeof within);
    for (int lane = 0; lane < lanes; lane++) within[lane] += p->index_base + ((int)c + lane) * (p->in.h * p->in.w);
    memcpy(indices + y * p->indices.row + x * p->indices.pixel + c, within, sizeof(int32_t) * (size_t)lanes);
}

#endif
