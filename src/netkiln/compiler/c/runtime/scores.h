/* Probabilities and logits. */
#ifndef NK_SCORES_H
#define NK_SCORES_H

#include "libc.h"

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

#endif
