/* Where a detector's numbers lie in its outputs, and how they code a box. grids.py has the formulas. */
#ifndef NK_GRIDS_H
#define NK_GRIDS_H

#include "pixels.h"
#include "scores.h"

enum { NK_BOX_CENTER, NK_BOX_CORNERS, NK_BOX_DISTANCES };
enum { NK_ACTIVATION_NONE, NK_ACTIVATION_SIGMOID, NK_ACTIVATION_TANH };
enum { NK_SIZE_PLAIN, NK_SIZE_EXP, NK_SIZE_SQUARE };
/* NONE: probabilities as they are. UNBOUNDED: as they are, and possibly above 1. */
enum { NK_RULE_NONE, NK_RULE_UNBOUNDED, NK_RULE_SIGMOID, NK_RULE_SOFTMAX, NK_RULE_TREE };

/* Field f of cell c is at start + c * cell_step + f * step. A step of 0 means that there are no such fields. */
typedef struct {
    size_t start, cell_step, step;
} nk_fields;

/* One anchor of one head: a candidate box for each cell. In input pixels,
 * centre = point + gain * offset_activation(xy), size = anchor * size_rule(size_scale * size_activation(wh)), and
 * score = objectness^exponents[0] * class^exponents[1] * (1 - mean uncertainty). */
typedef struct {
    nk_fields box, classes, objectness, uncertainty;
    nk_fields background; /* the score of no class, which a softmax counts in */
    nk_fields label; /* the number of the class, where `classes` is that class's score alone */
    nk_fields keypoints, angle, mask;
    int cells, columns; /* point = (cell + cell_offset) * stride; with no columns, 0 */
    const float (*priors)[4]; /* or each cell's own point, and the sizes that multiply its gains and its anchor */
    float stride[2], cell_offset, gain[2], keypoint_gain[2], anchor[2];
    int box_rule;
    int bins; /* with more than one, each of a box's four numbers is the mean bin under a softmax */
    int y_first;
    int offset_activation, size_activation, size_rule;
    float size_scale;
    int logits; /* whether objectness still needs a sigmoid */
    int class_rule;
    float exponents[2];
    int tree; /* where this grid's class tree starts in the detector's `parents` */
} nk_grid;

typedef struct {
    const nk_grid *grids;
    const int32_t *parents; /* of each class in a tree; -1 for a root */
    int grid_count, classes;
    int best_class_only, clip;
    int suppresses; /* whether there is any NMS */
    float nms_beta; /* 0 for plain IoU */
    int first_class; /* the number that the first of the `classes` goes by */
    int across_classes; /* whether boxes of different classes suppress each other */
    /* How many boxes enter NMS, in all and of each class, and how many of each class leave it. 0: any number. */
    int max_candidates, max_class_candidates, max_class_boxes;
} nk_detector;

static inline float nk_lesser(float a, float b) { return a < b ? a : b; }
static inline float nk_greater(float a, float b) { return a > b ? a : b; }

static inline const float *nk_fields_at(const float *outputs, nk_fields fields, int cell) {
    return outputs + fields.start + (size_t)cell * fields.cell_step;
}

static inline float nk_activated(float raw, int activation) {
    if (activation == NK_ACTIVATION_TANH) return 2.0f * nk_probability_of(2.0f * raw) - 1.0f;
    return activation == NK_ACTIVATION_SIGMOID ? nk_probability_of(raw) : raw;
}

/* Here and below, `side` is 0 for x and 1 for y. */
static inline float nk_cell_point(const nk_grid *grid, int cell, size_t side) {
    if (grid->priors) return grid->priors[cell][side];
    if (!grid->columns) return 0.0f;
    return ((float)(side ? cell / grid->columns : cell % grid->columns) + grid->cell_offset) * grid->stride[side];
}

static inline float nk_cell_extent(const nk_grid *grid, int cell, size_t side) {
    return grid->priors ? grid->priors[cell][2 + side] : 1.0f;
}

static inline float nk_box_number(const nk_grid *grid, const float *outputs, int cell, size_t number) {
    const size_t step = grid->box.step, bins = (size_t)grid->bins;
    const float *raw = nk_fields_at(outputs, grid->box, cell) + (grid->y_first ? number ^ 1 : number) * bins * step;
    if (bins == 1) return *raw;
    const float highest = raw[(size_t)nk_best_of(raw, grid->bins, step) * step];
    float total = 0.0f, moment = 0.0f;
    for (size_t bin = 0; bin < bins; bin++) {
        const float share = expf(raw[bin * step] - highest);
        total += share;
        moment += share * (float)bin;
    }
    return moment / total;
}

/* A box's two edges, in the input's pixels. */
static inline void nk_edges(const nk_grid *grid, const float *outputs, int cell, size_t side, float edges[2]) {
    const float point = nk_cell_point(grid, cell, side), extent = nk_cell_extent(grid, cell, side);
    const float gain = extent * grid->gain[side], second = nk_box_number(grid, outputs, cell, 2 + side);
    const float first = gain * nk_activated(nk_box_number(grid, outputs, cell, side), grid->offset_activation);
    if (grid->box_rule != NK_BOX_CENTER) {
        edges[0] = grid->box_rule == NK_BOX_DISTANCES ? point - first : point + first;
        edges[1] = point + gain * nk_activated(second, grid->offset_activation);
        return;
    }
    float size = grid->size_scale * nk_activated(second, grid->size_activation);
    /* exp of more than 30 would overflow once areas are taken. */
    if (grid->size_rule == NK_SIZE_EXP) size = expf(fminf(size, 30.0f));
    if (grid->size_rule == NK_SIZE_SQUARE) size *= size;
    const float half = 0.5f * size * extent * grid->anchor[side];
    edges[0] = point + first - half;
    edges[1] = point + first + half;
}

#endif
