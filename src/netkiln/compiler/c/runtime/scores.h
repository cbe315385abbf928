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
static inline int32_t nk_nan_bits(const float *value) {
    int32_t bits;
    memcpy(&bits, value, sizeof bits);
    return -((bits & 0x7fffffff) > 0x7f800000);
}

static inline int nk_holds_nan(const float *values, size_t count) {
    /* At -O2, gcc uses vectors only for a count that it knows to be a multiple of theirs. */
    const size_t quarter = count / 4 & ~(size_t)7;
    int32_t found = 0;
    /* Four runs at once keep more of memory on its way. */
    for (size_t i = 0; i < quarter; i++) {
        const float *value = values + i;
        found |= nk_nan_bits(value) | nk_nan_bits(value + quarter) | nk_nan_bits(value + 2 * quarter) |
                 nk_nan_bits(value + 3 * quarter);
    }
    for (size_t i = 4 * quarter; i < count; i++) found |= nk_nan_bits(values + i);
    return found != 0;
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
