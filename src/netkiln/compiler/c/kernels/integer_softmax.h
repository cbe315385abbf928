/* Softmax of bytes along one axis. Operands: output, input, and a table of e^-d for each distance d below the largest.
 * y = clip((e * multiplier + (total << 7)) / (total << 8) + zero, low, high), with one division for the whole axis.
 */
#ifndef NK_INTEGER_SOFTMAX_H
#define NK_INTEGER_SOFTMAX_H

#include "loops.h"
#include "scalar.h"

typedef struct {
    NK_WALK;
    int size;                        /* of the axis */
    ptrdiff_t out_stride, in_stride; /* along it */
    int64_t multiplier;
    int zero, low, high;
} nk_integer_softmax_layer;

NK_INLINE void nk_integer_softmax(const nk_integer_softmax_layer *l, const nk_task *task) {
    char *const out = task->operand[0];
    const uint8_t *const in = (const uint8_t *)task->operand[1];
    const int32_t *const table = (const int32_t *)(void *)task->operand[2];
    NK_EACH_PIECE(at, &l->loops, task) {
        for (ptrdiff_t i = at.begin; i < at.end; i++) {
            const uint8_t *const values = in + at.offset[1] + i * l->loops.run.stride[1];
            int largest = 0;
            int64_t total = 0;
            for (ptrdiff_t k = 0; k < l->size; k++) largest = NK_MAX(largest, values[k * l->in_stride]);
            for (ptrdiff_t k = 0; k < l->size; k++) total += table[largest - values[k * l->in_stride]];
            /* As e is at most 2^16, the quotient from this reciprocal is short by at most one. */
            const int64_t reciprocal = (l->multiplier << 8) / total;
            for (ptrdiff_t k = 0; k < l->size; k++) {
                const int64_t e = table[largest - values[k * l->in_stride]], guess = (e * reciprocal + (1 << 15)) >> 16;
                const int64_t y = guess + ((guess + 1) * (total << 8) <= e * l->multiplier + (total << 7)) + l->zero;
                const ptrdiff_t to = at.offset[0] + i * l->loops.run.stride[0] + k * l->out_stride;
                nk_write_integer(l->out_type, out, to, NK_MIN(NK_MAX(y, l->low), l->high));
            }
        }
    }
}

#endif
