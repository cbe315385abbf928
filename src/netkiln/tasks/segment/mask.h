/* From a segmenter's output to a class for each pixel of the source image. */
#ifndef NK_MASK_H
#define NK_MASK_H

#include "pixels.h"
#include "scores.h"

enum { NK_UNSEEN = 255 };

/* A map for each class, one map for the second of two classes, or with `indices` one map of class numbers. */
typedef struct {
    int maps, height, width, channels_last, indices, logits;
} nk_maps;

/* For each cell of a row, a score or a class. */
#define NK_MASK_SCRATCH_BYTES(width) ((size_t)(width) * (sizeof(float) + sizeof(int32_t)))

/* Follows the centres of the source's pixels through a map's cells: at `cell` + remainder / denominator.
 * Integers keep it exact, and stepping needs no division. */
typedef struct {
    int first, stop; /* the source pixels that the network saw */
    int cell, cell_step;
    int lowest, highest; /* the cells that show the image rather than padding */
    int64_t remainder, remainder_step, denominator;
    float per_denominator;
} nk_walk;

/* How many of the axis's pixels have their centre before input pixel `edge`. */
static inline int nk_pixels_before(const nk_axis *axis, int edge) {
    const int64_t twice = 2 * (int64_t)(edge - axis->offset) * axis->length + axis->scaled - 1;
    const int64_t pixels = twice / (2 * (int64_t)axis->scaled);
    return pixels < 0 ? 0 : pixels > axis->length ? axis->length : (int)pixels;
}

static inline nk_walk nk_start_walk(const nk_axis *axis, int cells) {
    const int first = nk_pixels_before(axis, 0);
    const int64_t denominator = 2 * (int64_t)axis->length * axis->size, step = 2 * (int64_t)axis->scaled * cells;
    const int64_t centre = (2 * (int64_t)first + 1) * axis->scaled + 2 * (int64_t)axis->offset * axis->length;
    const int64_t numerator = centre * cells;
    const nk_walk walk = {
        .first = axis->start + first,
        .stop = axis->start + nk_pixels_before(axis, axis->size),
        .cell = (int)(numerator / denominator),
        .cell_step = (int)(step / denominator),
        .lowest = axis->first * cells / axis->size,
        .highest = (axis->stop * cells - 1) / axis->size,
        .remainder = numerator % denominator,
        .remainder_step = step % denominator,
        .denominator = denominator,
        .per_denominator = 1.0f / (float)denominator,
    };
    return walk;
}

static inline void nk_advance(nk_walk *walk) {
    walk->remainder += walk->remainder_step;
    const int carry = walk->remainder >= walk->denominator;
    walk->remainder -= carry ? walk->denominator : 0;
    walk->cell += walk->cell_step + carry;
}

/* The two cells whose centres the walk stands between. */
static inline nk_tap nk_walk_tap(const nk_walk *walk) {
    const float from_centre = (float)walk->remainder * walk->per_denominator - 0.5f;
    const int before = from_centre < 0.0f;
    const nk_tap tap = {
        .low = nk_clamp(walk->cell - before, walk->lowest, walk->highest),
        .high = nk_clamp(walk->cell - before + 1, walk->lowest, walk->highest),
        .high_weight = from_centre + (float)before,
    };
    return tap;
}

/* The best class of each cell in one row of the maps. */
static inline void nk_best_classes(const nk_maps *layout, const float *restrict output, int row,
                                   float *restrict highest, int32_t *restrict best) {
    const int width = layout->width;
    const size_t start = (size_t)row * (size_t)width, plane = (size_t)layout->height * (size_t)width;
    for (int x = 0; x < width; x++) {
        const size_t cell = start + (size_t)x;
        highest[x] = output[cell];
        best[x] = layout->indices         ? (int32_t)fmaxf(0.0f, fminf(output[cell], NK_UNSEEN))
                  : layout->channels_last ? nk_best_of(output + cell * (size_t)layout->maps, layout->maps, 1)
                                          : 0;
    }
    for (int32_t map = 1; !layout->channels_last && map < layout->maps; map++) {
        const float *scores = output + (size_t)map * plane + start;
        for (int x = 0; x < width; x++) {
            const int32_t better = -(scores[x] > highest[x]);
            best[x] = (map & better) | (best[x] & ~better);
            highest[x] = scores[x] > highest[x] ? scores[x] : highest[x];
        }
    }
}

/* Many classes: the best class of the nearest cell. One map: resized bilinearly, then cut at probability `score`. */
static inline void nk_write_mask(const nk_maps *layout, const float *output, const nk_placement *at, float score,
                                 void *scratch, uint8_t *mask) {
    const nk_walk columns = nk_start_walk(&at->x, layout->width);
    const size_t width = (size_t)at->x.source;
    const float cut = layout->logits ? nk_logit_of(score) : score;
    float *scores = (float *)scratch;
    int32_t *best = (int32_t *)(scores + layout->width);
    nk_walk y = nk_start_walk(&at->y, layout->height);
    int last_cell = -1;

    memset(mask, NK_UNSEEN, width * (size_t)at->y.source);
    for (int row = y.first; row < y.stop; row++, nk_advance(&y)) {
        uint8_t *out = mask + (size_t)row * width;
        nk_walk x = columns;
        if (layout->maps == 1 && !layout->indices) {
            const nk_tap rows = nk_walk_tap(&y);
            const float *low = output + rows.low * layout->width, *high = output + rows.high * layout->width;
            for (int i = 0; i < layout->width; i++) scores[i] = low[i] + (high[i] - low[i]) * rows.high_weight;
            for (int column = x.first; column < x.stop; column++, nk_advance(&x)) {
                const nk_tap tap = nk_walk_tap(&x);
                out[column] = scores[tap.low] + (scores[tap.high] - scores[tap.low]) * tap.high_weight > cut;
            }
        } else if (y.cell == last_cell) {
            memcpy(out, out - width, width);
        } else {
            nk_best_classes(layout, output, y.cell, scores, best);
            for (int column = x.first; column < x.stop; column++, nk_advance(&x)) out[column] = (uint8_t)best[x.cell];
            last_cell = y.cell;
        }
    }
}

#endif
