/* Finds the cells and classes that score above a threshold, best first. Most are ruled out by their raw values. */
#ifndef NK_CANDIDATES_H
#define NK_CANDIDATES_H

#include "grids.h"

/* The cells whose class scores are compared with the threshold together. */
enum { NK_SCAN = 128 };

typedef struct {
    float score;
    int32_t grid, cell, index;
} nk_candidate;

/* A heap, worst on top, of the best candidates that come after `last`. */
typedef struct {
    nk_candidate *heap;
    int count, capacity;
    float threshold;
    const nk_candidate *last;
} nk_batch;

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
    if (batch->count == batch->capacity) {
        if (nk_comes_before(&candidate, &heap[0])) nk_replace_worst(heap, batch->capacity, candidate);
        return;
    }
    int at = batch->count++;
    for (; at > 0 && nk_comes_before(&heap[(at - 1) / 2], &candidate); at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
    heap[at] = candidate;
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

static inline float nk_raised(float probability, float exponent) {
    return exponent == 1.0f ? probability : powf(nk_greater(probability, 0.0f), exponent);
}

/* The raw value below which a factor of the score is less than `needed`, with room for rounding. */
static inline float nk_gate(float needed, float exponent, int is_logit) {
    const float probability = 0.999f * nk_raised(needed, 1.0f / exponent);
    return is_logit ? nk_logit_of(probability) : probability;
}

static inline float nk_class_gate(const nk_grid *grid, float needed) {
    if (grid->class_rule != NK_RULE_NONE && grid->class_rule != NK_RULE_SIGMOID) return -3e38f;
    return nk_gate(needed, grid->exponents[1], grid->class_rule == NK_RULE_SIGMOID);
}

static inline double nk_class_log_total(const nk_grid *grid, const float *outputs, int cell, int classes) {
    const double total = nk_log_total(nk_fields_at(outputs, grid->classes, cell), classes, grid->classes.step);
    if (!grid->background.step) return total;
    const float both[] = {(float)total, *nk_fields_at(outputs, grid->background, cell)};
    return nk_log_total(both, 2, 1);
}

static inline void nk_offer_cell(nk_batch *batch, nk_candidate place, const nk_detector *detector,
                                 const float *outputs, float weight) {
    const nk_grid *grid = &detector->grids[place.grid];
    const float *raw = nk_fields_at(outputs, grid->classes, place.cell);
    const size_t step = grid->classes.step;
    const int rule = grid->class_rule, count = grid->label.step ? 1 : detector->classes;
    if (rule == NK_RULE_TREE) {
        if (weight > batch->threshold) nk_offer_tree(batch, place, detector->parents + grid->tree, raw, count, step);
        return;
    }
    /* Rows that only fill the output up name no class. */
    const float named = grid->label.step ? *nk_fields_at(outputs, grid->label, place.cell) + 0.5f : 0.0f;
    if (!(named >= 0.0f && named < (float)detector->classes)) return;
    const int first = detector->best_class_only ? nk_best_of(raw, count, step) : 0;
    const int stop = detector->best_class_only ? first + 1 : count;
    const double log_total = rule == NK_RULE_SOFTMAX ? nk_class_log_total(grid, outputs, place.cell, count) : 0.0;
    const float gate = nk_class_gate(grid, weight > 0.0f ? batch->threshold / weight : 0.0f);
    for (int index = first; index < stop; index++) {
        float value = raw[(size_t)index * step];
        if (value < gate) continue;
        if (rule == NK_RULE_SIGMOID) value = nk_probability_of(value);
        if (rule == NK_RULE_SOFTMAX) value = expf((float)(value - log_total));
        nk_offer(batch, place, index + (int)named, weight * nk_raised(value, grid->exponents[1]));
    }
}

/* The best raw score of each of `count` cells. Scores that are stored class by class are read that way. */
static inline void nk_highest_scores(const nk_grid *grid, const float *outputs, int first, int count, int classes,
                                     float *restrict highest) {
    const nk_fields fields = grid->classes;
    const float *restrict raw = nk_fields_at(outputs, fields, first);
    for (int i = 0; i < count; i++) highest[i] = raw[(size_t)i * fields.cell_step];
    for (int index = 1; index < classes; index++) {
        raw += fields.step;
        if (fields.cell_step == 1 && count == NK_SCAN) {
            /* At -O2, gcc uses vectors only for a count that it knows. */
            for (int i = 0; i < NK_SCAN; i++) highest[i] = nk_greater(raw[i], highest[i]);
        } else {
            for (int i = 0; i < count; i++) highest[i] = nk_greater(raw[(size_t)i * fields.cell_step], highest[i]);
        }
    }
}

static inline void nk_scan_classes(nk_batch *batch, const nk_detector *detector, const float *outputs, int number) {
    const nk_grid *grid = &detector->grids[number];
    float highest[NK_SCAN];
    for (int first = 0; first < grid->cells; first += NK_SCAN) {
        const int count = grid->cells - first < NK_SCAN ? grid->cells - first : NK_SCAN;
        nk_highest_scores(grid, outputs, first, count, grid->label.step ? 1 : detector->classes, highest);
        const float gate = nk_class_gate(grid, batch->count < batch->capacity ? batch->threshold : batch->heap->score);
        for (int i = 0; i < count; i++) {
            if (highest[i] < gate) continue;
            nk_offer_cell(batch, (nk_candidate){.grid = number, .cell = first + i}, detector, outputs, 1.0f);
        }
    }
}

static inline void nk_scan_objectness(nk_batch *batch, const nk_detector *detector, const float *outputs, int number) {
    const nk_grid *grid = &detector->grids[number];
    const float gate = nk_gate(batch->threshold, grid->exponents[0], grid->logits);
    for (int cell = 0; cell < grid->cells; cell++) {
        float weight = *nk_fields_at(outputs, grid->objectness, cell);
        if (weight <= gate && grid->class_rule != NK_RULE_UNBOUNDED) continue;
        weight = nk_raised(grid->logits ? nk_probability_of(weight) : weight, grid->exponents[0]);
        if (grid->uncertainty.step) {
            const float *raw = nk_fields_at(outputs, grid->uncertainty, cell);
            float doubt = 0.0f;
            for (size_t i = 0; i < 4; i++) doubt += nk_probability_of(raw[i * grid->uncertainty.step]);
            weight *= 1.0f - 0.25f * doubt;
        }
        nk_offer_cell(batch, (nk_candidate){.grid = number, .cell = cell}, detector, outputs, weight);
    }
}

/* Fills the batch, best first. */
static inline void nk_collect(nk_batch *batch, const nk_detector *detector, const float *outputs) {
    batch->count = 0;
    for (int number = 0; number < detector->grid_count; number++) {
        if (detector->grids[number].objectness.step) {
            nk_scan_objectness(batch, detector, outputs, number);
        } else {
            nk_scan_classes(batch, detector, outputs, number);
        }
    }
    for (int count = batch->count - 1; count > 0; count--) {
        const nk_candidate worst = batch->heap[0];
        nk_replace_worst(batch->heap, count, batch->heap[count]);
        batch->heap[count] = worst;
    }
}

#endif
