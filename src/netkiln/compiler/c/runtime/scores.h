/* Probabilities, and the likeliest classes of a classifier. */
#ifndef NK_SCORES_H
#define NK_SCORES_H

#include "libc.h"

/* UNKNOWN: logits, unless they are not negative and sum to 1. */
enum { NK_SCORES_PROBABILITIES, NK_SCORES_LOGITS, NK_SCORES_UNKNOWN };

static inline float nk_probability_of(float logit) { return 1.0f / (1.0f + expf(fminf(-logit, 88.0f))); }

static inline float nk_logit_of(float probability) {
    if (probability <= 0.0f || probability >= 1.0f) return probability <= 0.0f ? -3e38f : 3e38f;
    return logf(probability / (1.0f - probability));
}

/* Tests the bits, because -ffast-math removes isnan. */
static inline int nk_holds_nan(const float *values, size_t count) {
    int found = 0;
    for (size_t i = 0; i < count; i++) {
        int32_t bits;
        memcpy(&bits, values + i, sizeof bits);
        found |= (bits & 0x7fffffff) > 0x7f800000;
    }
    return found;
}

/* The first of the largest among `count` values that lie `step` apart. */
static inline int nk_best_of(const float *values, int count, size_t step) {
    int best = 0;
    float highest = values[0];
    for (int i = 1; i < count; i++) {
        const float value = values[(size_t)i * step];
        if (value > highest) {
            highest = value;
            best = i;
        }
    }
    return best;
}

/* The logarithm of a softmax's denominator: a value's probability is exp(value - this). */
static inline double nk_log_total(const float *values, int count, size_t step) {
    const float highest = values[(size_t)nk_best_of(values, count, step) * step];
    double total = 0.0;
    for (int i = 0; i < count; i++) total += expf(values[(size_t)i * step] - highest);
    return highest + log(total);
}

static inline int nk_are_logits(const float *scores, int count, int kind) {
    if (kind != NK_SCORES_UNKNOWN) return kind == NK_SCORES_LOGITS;
    double total = 0.0;
    for (int i = 0; i < count; i++) {
        if (scores[i] < 0.0f) return 1;
        total += scores[i];
    }
    return fabs(total - 1.0) > 1e-4;
}

#ifdef NK_CLASS /* the caller's struct, with `index` and `score` */

/* Writes the likeliest classes, best first, and returns how many. A lone score stands for two classes. */
static inline int nk_top_classes(const float *scores, int count, int kind, NK_CLASS *top, int capacity) {
    int logits = nk_are_logits(scores, count, kind), found = 0;
    float both[2];
    if (count == 1) {
        both[1] = logits ? nk_probability_of(scores[0]) : scores[0];
        both[0] = 1.0f - both[1];
        scores = both;
        count = 2;
        logits = 0;
    }
    for (int index = 0; index < count; index++) {
        if (found == capacity && scores[index] <= top[found - 1].score) continue;
        int at = found < capacity ? found++ : found - 1;
        for (; at > 0 && top[at - 1].score < scores[index]; at--) top[at] = top[at - 1];
        top[at].index = index;
        top[at].score = scores[index];
    }
    if (logits) {
        const double log_total = nk_log_total(scores, count, 1);
        for (int i = 0; i < found; i++) top[i].score = expf((float)(top[i].score - log_total));
    }
    return found;
}

#endif
#endif
