/* Depthwise convolution of integers. Operands: output, input, weights, table of rescale.h.
 *
 * Weights are packed as [vector of channels][group of NK_TAPS kernel rows][kernel column][the bytes of nk_dot_taps], or
 * where they do not fit int8, as int32 in groups of one row. The biases already take the input's zero point away, so
 * padding is read from a row of that value in scratch.
 */
#ifndef NK_INTEGER_DEPTHWISE_H
#define NK_INTEGER_DEPTHWISE_H

#include "rescale.h"
#include "spans.h"

typedef struct {
    nk_spans spans;
    nk_rescaling rescaling;
    int zero; /* of the input */
} nk_integer_depthwise_layer;

/* Adds `taps` kernel rows from `ky`, for `count` pixels whose windows start at (top, left). */
NK_INLINE void nk_add_rows(const nk_spans *s, const nk_task *task, nk_ints sums[][NK_MAX_VECTORS], const int8_t *weights,
                           int top, int left, ptrdiff_t c, int ky, int taps, int count, int clipped) {
    const nk_window *window = &s->window;
    const int wide = s->weight_type == NK_INT32, lanes = nk_width(s->in.c);
    const int first = clipped ? NK_MIN(NK_MAX(left, 0), s->in.w - 1) : left;
    const uint8_t *rows[NK_TAPS], *padding[NK_TAPS];
    NK_UNROLL for (int tap = 0; tap < taps; tap++) {
        const int y = top + (ky + tap) * window->dilation_h;
        padding[tap] = (const uint8_t *)task->scratch;
        rows[tap] = ((unsigned)y < (unsigned)s->in.h ? (const uint8_t *)task->operand[1] + y * s->in.row : padding[tap]) + first * s->in.pixel + c;
        NK_HOLD(rows[tap]);
    }
    const nk_ints outside = wide ? nk_widen(padding[0], lanes) : nk_load_taps(padding, taps, 0, lanes);
    NK_UNROLL for (int kx = 0; kx < window->kernel_w; kx++) {
        const nk_ints w = wide ? nk_load_ints(weights + kx * NK_BYTES) : nk_load_tap_weights(weights + kx * NK_TAPS * NK_LANES);
        NK_UNROLL for (int p = 0; p < count; p++) {
            const int column = p * window->stride_w + kx * window->dilation_w;
            const ptrdiff_t at = (ptrdiff_t)(left - first + column) * s->in.pixel;
            const nk_ints values = clipped && (left + column < 0 || left + column >= s->in.w) ? outside
                                 : wide ? nk_widen(rows[0] + at, lanes) : nk_load_taps(rows, taps, at, lanes);
            sums[p][0] = wide ? sums[p][0] + values * w : nk_dot_taps(sums[p][0], values, w, taps);
        }
    }
}

/* Computes `count` pixels from (y, x). With `clipped`, columns are tested against the image's edges. */
NK_INLINE void nk_integer_span(const nk_integer_depthwise_layer *l, const nk_task *task, int y, int x, int count, int clipped) {
    const nk_spans *s = &l->spans;
    const nk_window *window = &s->window;
    const int top = y * window->stride_h - window->pad_top, left = x * window->stride_w - window->pad_left;
    const int taps = s->weight_type == NK_INT32 ? 1 : NK_TAPS, rest = window->kernel_h % taps, whole = window->kernel_h - rest;
    const ptrdiff_t group_bytes = window->kernel_w * taps * NK_LANES * nk_size(s->weight_type);
    const int32_t *const table = (const int32_t *)(void *)task->operand[3];
    const int8_t *weights = (const int8_t *)task->operand[2];

    NK_ROLLED for (ptrdiff_t at = 0; at < s->in.c; at += NK_LANES) {
        const ptrdiff_t c = nk_start(at, s->in.c);
        nk_ints sums[NK_MAX_ROWS][NK_MAX_VECTORS];
        uint8_t *to[NK_MAX_ROWS];
        NK_UNROLL for (int p = 0; p < count; p++) {
            sums[p][0] = nk_load_ints(table + c);
            to[p] = (uint8_t *)task->operand[0] + y * s->out.row + x * s->out.pixel + p * s->out.pixel + c;
        }
        NK_ROLLED for (int ky = 0; ky < whole; ky += taps, weights += group_bytes)
            nk_add_rows(s, task, sums, weights, top, left, c, ky, taps, count, clipped);
        if (rest) {
            nk_add_rows(s, task, sums, weights, top, left, c, whole, rest, count, clipped);
            weights += group_bytes;
        }
        const nk_factors factors[1] = {nk_channel_factors(&l->rescaling, table, c)};
        nk_finish_sums(&l->rescaling, factors, sums, count, nk_width(s->in.c), to, s->out.pixel == NK_LANES);
    }
}

NK_INLINE void nk_integer_depthwise(const nk_integer_depthwise_layer *l, const nk_task *shared) {
    const nk_task task = *shared; /* which a stored byte cannot change */
    const nk_spans *s = &l->spans;
    const nk_range rows = nk_share(&task, s->out.h, s->per_row);
    const int last_x = nk_last_span(s), reach = (s->window.kernel_h - 1) * s->window.dilation_h - s->window.pad_top;
    const int meets_edge = rows.first * s->window.stride_h < s->window.pad_top || (rows.last - 1) * s->window.stride_h + reach >= s->in.h;
    memset(task.scratch, l->zero, (size_t)(meets_edge ? (s->in.w - 1) * s->in.pixel + s->in.c : nk_width(s->in.c)));
    for (int y = rows.first; y < rows.last; y++) {
        if (last_x > 0) nk_integer_span(l, &task, y, 0, s->span, 1);
        NK_ROLLED for (int x = s->span; x < last_x; x += s->span) nk_integer_span(l, &task, y, x, s->span, nk_middle_is_clipped(s));
        nk_integer_span(l, &task, y, last_x, s->out.w - last_x, 1);
    }
}

#endif
