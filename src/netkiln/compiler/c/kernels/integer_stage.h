/* Stages input rows for a direct convolution of integers: dense, padded with the zero point, and channels last.
 * Values become nk_units, or for 16-bit weights shorts less the zero point.
 */
#ifndef NK_INTEGER_STAGE_H
#define NK_INTEGER_STAGE_H

#include "blocks.h"
#include "rescale.h"

NK_INLINE ptrdiff_t nk_unit_size(const nk_blocking *b) { return b->weight_type == NK_INT16 ? 2 : (ptrdiff_t)sizeof(nk_unit); }
NK_INLINE int nk_unit_offset(const nk_blocking *b, int zero) { return b->weight_type == NK_INT16 ? zero : NK_UNIT_OFFSET; }

NK_INLINE void nk_stage_padding(const nk_blocking *b, int zero, char *to, ptrdiff_t count) {
    const int value = zero - nk_unit_offset(b, zero);
    if (nk_unit_size(b) == 1 || value == 0) memset(to, value, (size_t)(count * nk_unit_size(b)));
    else for (ptrdiff_t i = 0; i < count; i++) ((int16_t *)(void *)to)[i] = (int16_t)value;
}

NK_INLINE void nk_stage_run(const nk_blocking *b, int zero, char *to, const uint8_t *from, ptrdiff_t length) {
    const int step = NK_BYTES / (int)nk_unit_size(b), count = (int)NK_MIN(length, step);
    NK_ROLLED for (ptrdiff_t next = 0; next < length; next += step) {
        const ptrdiff_t at = length % step ? NK_MIN(next, length - count) : next;
        if (nk_unit_size(b) == 2) {
            const nk_shorts shorts = nk_widen_to_shorts(from + at, count, nk_unit_offset(b, zero));
            memcpy(to + 2 * at, &shorts, 2 * (size_t)count);
        } else {
            const nk_bytes bytes = nk_load_bytes(from + at, count);
            const nk_words words = (nk_words)nk_load_ints(&bytes) ^ NK_UNIT_OFFSET * 0x01010101u;
            memcpy(to + at, &words, (size_t)count);
        }
    }
}

/* Planes of up to four channels, such as a photo's, become pixels of four units. */
NK_INLINE void nk_stage_planes(const nk_blocking *b, int zero, char *to, const uint8_t *from, ptrdiff_t length) {
    const int count = nk_width(length), planes = b->in.c / b->groups;
    NK_ROLLED for (ptrdiff_t next = 0; next < length; next += NK_LANES) {
        const ptrdiff_t x = nk_start(next, length);
        nk_words words = {0};
        NK_UNROLL for (int c = 0; c < planes; c++) words |= (nk_words)nk_widen(from + c * b->in.channel + x, count) << 8 * c;
        nk_stage_run(b, zero, to + 4 * x * nk_unit_size(b), (const uint8_t *)&words, 4 * count);
    }
}

NK_INLINE void nk_stage_integers(const nk_blocking *b, int zero, const uint8_t *in, nk_range rows, char *to) {
    const nk_image *image = &b->in;
    const nk_range columns = nk_staged_columns(b);
    const ptrdiff_t depth = image->c / b->groups, pixel = b->depth * nk_unit_size(b), inside = columns.last - columns.first;

    /* A dense column of pixels, as a pointwise convolution has, is staged in long runs. */
    if (b->staged_w == 1 && image->h == b->out.h && b->window.kernel_h == 1 && b->window.stride_h == 1 && !b->window.pad_top
        && inside == 1 && image->channel == 1 && image->row == depth && depth < NK_BYTES) {
        for (; rows.first + NK_BYTES <= rows.last; rows.first += NK_BYTES, to += NK_BYTES * pixel)
            nk_stage_run(b, zero, to, in + rows.first * depth, NK_BYTES * depth);
    }
    for (int y = rows.first; y < rows.last; y++, to += b->staged_w * pixel) {
        if (y < 0 || y >= image->h) {
            nk_stage_padding(b, zero, to, (ptrdiff_t)b->staged_w * b->depth);
            continue;
        }
        nk_stage_padding(b, zero, to, (ptrdiff_t)columns.first * b->depth);
        nk_stage_padding(b, zero, to + columns.last * pixel, (ptrdiff_t)(b->staged_w - columns.last) * b->depth);
        const uint8_t *const from = in + y * image->row;
        char *const into = to + columns.first * pixel;
        if (image->pixel == 1 && b->depth == 4) {
            nk_stage_planes(b, zero, into, from, inside);
        } else if (image->channel == 1 && image->pixel == depth) {
            nk_stage_run(b, zero, into, from, inside * depth);
        } else if (image->channel == 1) {
            for (ptrdiff_t x = 0; x < inside; x++) nk_stage_run(b, zero, into + x * pixel, from + x * image->pixel, depth);
        } else {
            for (ptrdiff_t x = 0; x < inside; x++)
                for (ptrdiff_t c = 0; c < depth; c++)
                    nk_stage_run(b, zero, into + x * pixel + c * nk_unit_size(b), from + x * image->pixel + c * image->channel, 1);
        }
    }
}

#endif
