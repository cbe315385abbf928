/* From a pose network's outputs to keypoints in the source's pixels.
 *
 * Define NK_KEYPOINT first: the caller's struct, with `x`, `y` and `score`. */
#ifndef NK_POINTS_H
#define NK_POINTS_H

#include "pixels.h"
#include "scores.h"

/* The place of the first largest of `count` scores, moved to the top of the parabola through it and its neighbours. */
static inline float nk_peak(const float *scores, int count, size_t step) {
    const int best = nk_best_of(scores, count, step);
    if (best == 0 || best == count - 1) return (float)best;
    const float *top = scores + (size_t)best * step, before = *(top - step), after = top[step];
    const float bend = 2.0f * *top - before - after;
    return (float)best + (bend > 0.0f && bend < 3e38f ? (after - before) / (2.0f * bend) : 0.0f);
}

/* A heat map of `width` by `height` cells that lie `step` apart. */
static inline NK_KEYPOINT nk_map_peak(const float *map, int width, int height, size_t step) {
    const size_t best = (size_t)nk_best_of(map, width * height, step), column = best % (size_t)width;
    const float x = nk_peak(map + (best - column) * step, width, step);
    return (NK_KEYPOINT){x, nk_peak(map + column * step, height, (size_t)width * step), map[best * step]};
}

/* One row of scores along each axis. */
static inline NK_KEYPOINT nk_bins_peak(const float *across, int width, const float *down, int height) {
    const float score = fminf(across[nk_best_of(across, width, 1)], down[nk_best_of(down, height, 1)]);
    return (NK_KEYPOINT){nk_peak(across, width, 1), nk_peak(down, height, 1), score};
}

#endif
