/* Stages input rows for a direct convolution of floats: dense, padded and float. */
#ifndef NK_STAGE_H
#define NK_STAGE_H

#include "access.h"
#include "blocks.h"

NK_INLINE void nk_stage_floats(float *to, nk_type type, const char *in, ptrdiff_t from, ptrdiff_t stride, ptrdiff_t length) {
    NK_ROLLED for (ptrdiff_t next = 0; next < length; next += NK_LANES) {
        const ptrdiff_t at = nk_start(next, length);
        nk_store(NK_FLOAT32, to, at, 1, nk_width(length), nk_load(type, in, from + at * stride, stride, nk_width(length)));
    }
}

NK_INLINE void nk_stage(const nk_blocking *b, const char *in, nk_range rows, float *to) {
    const nk_image *image = &b->in;
    const nk_range columns = nk_staged_columns(b);
    /* A line is a row of pixels, or of one plane. */
    const int lines = b->planes ? b->depth : 1, depth = b->depth / lines, width = b->staged_w, inside = columns.last - columns.first;

    for (int y = rows.first; y < rows.last; y++) {
        NK_ROLLED for (int line = 0; line < lines; line++, to += (ptrdiff_t)width * depth) {
            if (y < 0 || y >= image->h) {
                memset(to, 0, sizeof(float) * width * depth);
                continue;
            }
            memset(to, 0, sizeof(float) * columns.first * depth);
            memset(to + columns.last * depth, 0, sizeof(float) * (width - columns.last) * depth);
            const ptrdiff_t from = y * image->row + line * image->channel;
            float *const into = to + columns.first * depth;
            if (depth == 1) nk_stage_floats(into, image->type, in, from, image->pixel, inside);
            else if (image->channel == 1 && image->pixel == depth) nk_stage_floats(into, image->type, in, from, 1, (ptrdiff_t)inside * depth);
            else for (ptrdiff_t x = 0; x < inside; x++) nk_stage_floats(into + x * depth, image->type, in, from + x * image->pixel, image->channel, depth);
        }
    }
}

#endif
