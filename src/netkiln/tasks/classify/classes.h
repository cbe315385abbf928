/* The likeliest classes of a classifier. Define NK_CLASS first: a struct with `index` and `score`. */
#ifndef NK_CLASSES_H
#define NK_CLASSES_H

#include "pixels.h"
#include "scores.h"

/* UNKNOWN: logits, unless they are not negative and sum to 1. */
enum { NK_SCORES_PROBABILITIES, NK_SCORES_LOGITS, NK_SCORES_UNKNOWN };

static inline int nk_are_logits(const float *scores, int count, int kind) {
    if (kind != NK_SCORES_UNKNOWN) return kind == NK_SCORES_LOGITS;
    double total = 0.0;
    for (int i = 0; i < count; i++) {
        if (scores[i] < 0.0f) return 1;
        total += scores[i];
    }
    return fabs(total - 1.0) > 1e-4;
}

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
