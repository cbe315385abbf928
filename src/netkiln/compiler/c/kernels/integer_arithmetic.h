/* The broadcasting sum or product of two quantized tensors. Operands: output, then the two inputs. */
#ifndef NK_INTEGER_ARITHMETIC_H
#define NK_INTEGER_ARITHMETIC_H

#include "loops.h"
#include "rescale.h"

typedef struct {
    int multiplies;
    int32_t zeros[2], weights[2]; /* a sum weighs each input */
    int32_t multiplier, shift;
    nk_rescaling rescaling;
    nk_loops loops;
} nk_integer_arithmetic_layer;

NK_INLINE void nk_integer_arithmetic(const nk_integer_arithmetic_layer *l, const nk_task *task) {
    uint8_t *const out = (uint8_t *)task->operand[0];
    const char *const first = task->operand[1], *const second = task->operand[2];
    const ptrdiff_t *const stride = l->loops.run.stride, length = l->loops.run.size;
    const int count = (int)NK_MIN(length, NK_BYTES);
    const nk_factors factors = nk_uniform_factors(&l->rescaling, l->multiplier, l->shift);
    const nk_range units = nk_units(&l->loops, task);

    for (int unit = units.first; unit < units.last; unit++) {
        const nk_position at = nk_locate(&l->loops, unit);
        NK_ROLLED for (ptrdiff_t next = at.begin; next < at.end; next += NK_BYTES) {
            const ptrdiff_t start = length % NK_BYTES ? NK_MIN(next, length - count) : next;
            nk_ints values[4];
            NK_UNROLL for (int part = 0; part < 4; part++) {
                const int lanes = NK_MIN(count - part * NK_LANES, NK_LANES);
                if (lanes <= 0) {
                    values[part] = values[0];
                    continue;
                }
                const ptrdiff_t i = start + part * NK_LANES;
                const nk_ints a = nk_load_lanes(NK_UINT8, first, at.offset[1] + i * stride[1], stride[1], lanes);
                const nk_ints b = nk_load_lanes(NK_UINT8, second, at.offset[2] + i * stride[2], stride[2], lanes);
                const nk_ints sum = l->multiplies ? (a - l->zeros[0]) * (b - l->zeros[1])
                    : a * l->weights[0] + b * l->weights[1] - (l->zeros[0] * l->weights[0] + l->zeros[1] * l->weights[1]);
                values[part] = nk_rescale(&l->rescaling, factors, sum);
            }
            nk_store_clipped(&l->rescaling, out + at.offset[0] + start * stride[0], stride[0], count, values);
        }
    }
}

#endif
