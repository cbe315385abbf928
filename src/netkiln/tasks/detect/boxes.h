/* From a detector's outputs to boxes after non-maximum suppression, in the source's pixels.
 *
 * Candidates are taken best first, in batches of a fixed size. If a batch ends before the caller's array is full, the
 * outputs are scanned again for the next one, so fixed memory gives the same boxes as sorting all candidates would.
 *
 * Define NK_BOX first: the caller's struct, with `index`, `score`, `left`, `top`, `right` and `bottom`. */
#ifndef NK_BOXES_H
#define NK_BOXES_H

#include "pixels.h"
#include "scores.h"

/* CORNERS: the four fields are the box's edges, to be multiplied by the stride. */
enum { NK_SIZE_PLAIN, NK_SIZE_EXP, NK_SIZE_SQUARE, NK_SIZE_CORNERS };
/* PLAIN: probabilities as they are. UNBOUNDED: as they are, and possibly above 1. */
enum { NK_RULE_PLAIN, NK_RULE_UNBOUNDED, NK_RULE_SIGMOID, NK_RULE_SOFTMAX, NK_RULE_TREE };
enum { NK_BATCH = 1024 };

/* Field f of cell c is at start + c * cell_step + f * step. A step of 0 means that there are no such fields. */
typedef struct {
    size_t start, cell_step, step;
} nk_fields;

/* One anchor of one head: a candidate box for each cell. In input pixels,
 * centre = (cell + scale_xy * (xy - 0.5) + 0.5) * stride, size = size_rule(wh) * anchor, and
 * score = objectness * class * (1 - mean uncertainty). */
typedef struct {
    nk_fields box, classes, objectness, uncertainty;
    int cells, columns; /* no columns: the centres need no cell added */
    float stride[2], anchor[2], scale_xy;
    int logits; /* whether xy, objectness and uncertainty still need a sigmoid */
    int size_rule, class_rule;
    int tree; /* where this grid's class tree starts in the detector's `parents` */
    int y_first; /* whether a box's fields are y, x, h, w */
} nk_grid;

typedef struct {
    const nk_grid *grids;
    const int32_t *parents; /* of each class in a tree; -1 for a root */
    int grid_count, classes;
    int best_class_only, clip;
    float nms_beta; /* 0 for plain IoU */
    int first_class; /* the number that the first of the `classes` goes by */
    int across_classes; /* whether boxes of different classes suppress each other */
    /* How many boxes enter NMS, in all and of each class, and how many of each class leave it. 0: any number. */
    int max_candidates, max_class_candidates, max_class_boxes;
} nk_detector;

typedef struct {
    float score;
    int32_t grid, cell, index;
} nk_candidate;

/* A heap, worst on top, of the best candidates that come after `last`. */
typedef struct {
    nk_candidate *heap;
    int count;
    float threshold;
    const nk_candidate *last;
} nk_batch;

/* `counted` is the number of classes where there is a `max_class_candidates`, and otherwise 0. */
#define NK_BOXES_SCRATCH_BYTES(counted) (NK_BATCH * sizeof(nk_candidate) + (counted) * sizeof(int32_t))

/* The order of taking: by falling score, and equal scores by place. */
static inline int nk_comes_before(const nk_candidate *a, const nk_candidate *b) {
    if (a->score != b->score) return a->score > b->score;
    if (a->grid != b->grid) return a->grid < b->grid;
    return a->cell != b->cell ? a->cell < b->cell : a->index < b->index;
}

static inline void nk_replace_worst(nk_candidate *heap, int count, nk_candidate candidate) {
    int at = 0;
    for (int child = 1; child < count; child = 2 * at + 1) {
        if (child + 1 < count && nk_comes_before(&heap[child], &heap[child + 1])) child++;
        if (!nk_comes_before(&candidate, &heap[child])) break;
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = candidate;
}

static inline void nk_offer(nk_batch *batch, nk_candidate candidate, int index, float score) {
    nk_candidate *heap = batch->heap;
    candidate.index = index;
    candidate.score = score;
    if (!(score > batch->threshold) || (batch->last && !nk_comes_before(batch->last, &candidate))) return;
    if (batch->count == NK_BATCH) {
        if (nk_comes_before(&candidate, &heap[0])) nk_replace_worst(heap, NK_BATCH, candidate);
        return;
    }
    int at = batch->count++;
    for (; at > 0 && nk_comes_before(&heap[(at - 1) / 2], &candidate); at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
    heap[at] = candidate;
}

static inline const float *nk_fields_at(const float *outputs, nk_fields fields, int cell) {
    return outputs + fields.start + (size_t)cell * fields.cell_step;
}

/* Darknet answers with the deepest class whose path is likelier than a half. Parents come before their children. */
static inline void nk_offer_tree(nk_batch *batch, nk_candidate place, const int32_t *parents, const float *raw,
                                 int classes, size_t step) {
    int deepest = -1;
    float path = 1.0f;
    for (int start = 0, stop = 0; start < classes; start = stop) {
        while (stop < classes && parents[stop] == parents[start]) stop++;
        if (parents[start] != deepest && parents[start] >= 0) continue;
        const float *siblings = raw + (size_t)start * step;
        const int best = nk_best_of(siblings, stop - start, step);
        const float share = expf((float)(siblings[(size_t)best * step] - nk_log_total(siblings, stop - start, step)));
        const float likelihood = parents[start] < 0 ? share : share * path;
        if (likelihood > 0.5f) {
            deepest = start + best;
            path = likelihood;
        }
    }
    if (deepest >= 0) nk_offer(batch, place, deepest, path);
}

static inline void nk_offer_cell(nk_batch *batch, nk_candidate place, const nk_detector *detector,
                                 const float *outputs, float weight) {
    const nk_grid *grid = &detector->grids[place.grid];
    const float *raw = nk_fields_at(outputs, grid->classes, place.cell);
    const size_t step = grid->classes.step;
    const int rule = grid->class_rule;
    if (rule == NK_RULE_TREE) {
        const int32_t *parents = detector->parents + grid->tree;
        if (weight > batch->threshold) nk_offer_tree(batch, place, parents, raw, detector->classes, step);
        return;
    }
    const int first = detector->best_class_only ? nk_best_of(raw, detector->classes, step) : 0;
    const int stop = detector->best_class_only ? first + 1 : detector->classes;
    const double log_total = rule == NK_RULE_SOFTMAX ? nk_log_total(raw, detector->classes, step) : 0.0;
    /* Most classes are ruled out by their raw value, with room for rounding, before any exp. */
    const float needed = weight > 0.0f ? 0.999f * batch->threshold / weight : 0.0f;
    const float gate = rule == NK_RULE_SIGMOID ? nk_logit_of(needed) : rule == NK_RULE_PLAIN ? needed : -3e38f;
    for (int index = first; index < stop; index++) {
        float value = raw[(size_t)index * step];
        if (value < gate) continue;
        if (rule == NK_RULE_SIGMOID) value = nk_probability_of(value);
        if (rule == NK_RULE_SOFTMAX) value = expf((float)(value - log_total));
        nk_offer(batch, place, index, weight * value);
    }
}

/* Fills the batch, best first. */
static inline void nk_collect(nk_batch *batch, const nk_detector *detector, const float *outputs) {
    batch->count = 0;
    for (int number = 0; number < detector->grid_count; number++) {
        const nk_grid *grid = &detector->grids[number];
        const float lowest = grid->logits ? nk_logit_of(batch->threshold) - 1e-3f : batch->threshold;
        for (int cell = 0; cell < grid->cells; cell++) {
            float weight = 1.0f;
            if (grid->objectness.step) {
                weight = *nk_fields_at(outputs, grid->objectness, cell);
                if (weight <= lowest && grid->class_rule != NK_RULE_UNBOUNDED) continue;
                if (grid->logits) weight = nk_probability_of(weight);
            }
            if (grid->uncertainty.step) {
                const float *raw = nk_fields_at(outputs, grid->uncertainty, cell);
                float doubt = 0.0f;
                for (size_t i = 0; i < 4; i++) doubt += nk_probability_of(raw[i * grid->uncertainty.step]);
                weight *= 1.0f - 0.25f * doubt;
            }
            nk_offer_cell(batch, (nk_candidate){.grid = number, .cell = cell}, detector, outputs, weight);
        }
    }
    for (int count = batch->count - 1; count > 0; count--) {
        const nk_candidate worst = batch->heap[0];
        nk_replace_worst(batch->heap, count, batch->heap[count]);
        batch->heap[count] = worst;
    }
}

/* A box's two edges along x (0) or y (1), as fractions of the source: Darknet's NMS measures distances in those. */
static inline void nk_edges(const nk_grid *grid, const float *outputs, int cell, size_t side, const nk_axis *axis,
                            float *low, float *high) {
    const float *raw = nk_fields_at(outputs, grid->box, cell);
    const size_t field = grid->y_first ? 1 - side : side;
    float centre = raw[field * grid->box.step], size = raw[(2 + field) * grid->box.step];
    if (grid->columns) {
        const float offset = ((grid->logits ? nk_probability_of(centre) : centre) - 0.5f) * grid->scale_xy + 0.5f;
        centre = (float)(side ? cell / grid->columns : cell % grid->columns) + offset;
    }
    if (grid->size_rule == NK_SIZE_CORNERS) {
        size -= centre;
        centre += 0.5f * size;
    }
    centre *= grid->stride[side];
    /* exp of more than 30 would overflow once areas are taken. */
    if (grid->size_rule == NK_SIZE_EXP) size = expf(fminf(size, 30.0f));
    if (grid->size_rule == NK_SIZE_SQUARE) size *= size;
    const float half = 0.5f * size * grid->anchor[side], scale = (float)axis->length / (float)axis->scaled;
    *low = ((float)axis->start + (centre - half - axis->box_offset) * scale) / (float)axis->source;
    *high = ((float)axis->start + (centre + half - axis->box_offset) * scale) / (float)axis->source;
}

static inline float nk_lesser(float a, float b) { return a < b ? a : b; }
static inline float nk_greater(float a, float b) { return a > b ? a : b; }

/* Whether IoU, or with `beta` IoU - (centre distance^2 / enclosing diagonal^2)^beta, exceeds the limit. */
static inline int nk_overlap_exceeds(const NK_BOX *a, const NK_BOX *b, float beta, float limit) {
    const float shared = nk_greater(nk_lesser(a->right, b->right) - nk_greater(a->left, b->left), 0.0f) *
                         nk_greater(nk_lesser(a->bottom, b->bottom) - nk_greater(a->top, b->top), 0.0f);
    const float areas = (a->right - a->left) * (a->bottom - a->top) + (b->right - b->left) * (b->bottom - b->top);
    const float iou = shared / nk_greater(areas - shared, 1e-30f);
    if (iou <= limit || beta == 0.0f) return iou > limit;
    const float dx = 0.5f * (a->left + a->right - b->left - b->right);
    const float dy = 0.5f * (a->top + a->bottom - b->top - b->bottom);
    const float width = nk_greater(a->right, b->right) - nk_lesser(a->left, b->left);
    const float height = nk_greater(a->bottom, b->bottom) - nk_lesser(a->top, b->top);
    return iou - powf((dx * dx + dy * dy) / nk_greater(width * width + height * height, 1e-30f), beta) > limit;
}

static inline float nk_in_pixels(float fraction, const nk_axis *axis, int clip) {
    return (clip ? nk_lesser(nk_greater(fraction, 0.0f), 1.0f) : fraction) * (float)axis->source;
}

/* Writes the boxes that score above `score` and survive NMS, best first, and returns how many. */
static inline int nk_find_boxes(const nk_detector *detector, const float *outputs, const nk_placement *at, float score,
                                float iou, void *scratch, NK_BOX *boxes, int capacity) {
    nk_batch batch = {.heap = (nk_candidate *)scratch, .threshold = score};
    nk_candidate last;
    int32_t *entered = (int32_t *)(batch.heap + NK_BATCH);
    for (int index = 0; detector->max_class_candidates && index < detector->classes; index++) entered[index] = 0;
    int found = 0, taken = 0;
    do {
        nk_collect(&batch, detector, outputs);
        for (int i = 0; i < batch.count && found < capacity; i++) {
            last = batch.heap[i];
            if (detector->max_candidates && ++taken > detector->max_candidates) {
                capacity = found;
                break;
            }
            if (detector->max_class_candidates && ++entered[last.index] > detector->max_class_candidates) continue;
            NK_BOX box = {.index = last.index + detector->first_class, .score = last.score};
            nk_edges(&detector->grids[last.grid], outputs, last.cell, 0, &at->x, &box.left, &box.right);
            nk_edges(&detector->grids[last.grid], outputs, last.cell, 1, &at->y, &box.top, &box.bottom);
            int beaten = 0, rivals = 0;
            for (const NK_BOX *kept = boxes; kept < boxes + found && !beaten; kept++) {
                if (kept->index != box.index && !detector->across_classes) continue;
                beaten = ++rivals == detector->max_class_boxes ||
                         nk_overlap_exceeds(kept, &box, detector->nms_beta, iou);
            }
            if (!beaten) boxes[found++] = box;
        }
        batch.last = &last;
    } while (batch.count == NK_BATCH && found < capacity);

    for (NK_BOX *box = boxes; box < boxes + found; box++) {
        box->left = nk_in_pixels(box->left, &at->x, detector->clip);
        box->top = nk_in_pixels(box->top, &at->y, detector->clip);
        box->right = nk_in_pixels(box->right, &at->x, detector->clip);
        box->bottom = nk_in_pixels(box->bottom, &at->y, detector->clip);
    }
    return found;
}

#endif
