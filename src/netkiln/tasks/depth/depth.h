/* From a depth estimator's output to a number for each pixel of the source image. */
#ifndef NK_DEPTH_H
#define NK_DEPTH_H

#include "maps.h"
#include "scores.h"

/* Resizes the map bilinearly. What a crop hid from the network is NaN. `row` is scratch for one row of the map. */
static inline void nk_write_depth(const nk_maps *layout, const float *output, const nk_placement *at, float *row,
                                  float *depth) {
    const nk_walk columns = nk_start_walk(&at->x, layout->width);
    const size_t width = (size_t)at->x.source;
    nk_walk y = nk_start_walk(&at->y, layout->height);
    /* A float with all its bits set is NaN. */
    memset(depth, 0xff, width * (size_t)at->y.source * sizeof *depth);
    for (int line = y.first; line < y.stop; line++, nk_advance(&y)) {
        float *out = depth + (size_t)line * width;
        nk_between_rows(layout, output, 0, nk_walk_tap(&y), row);
        nk_walk x = columns;
        for (int column = x.first; column < x.stop; column++, nk_advance(&x)) {
            out[column] = nk_between_columns(row, nk_walk_tap(&x));
        }
    }
}

#endif
