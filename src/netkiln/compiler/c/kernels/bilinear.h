/* Interpolates along two axes at once, with two taps on each, and perhaps adds a tensor of the output's type. The run
 * follows neither axis, and is long enough to pay for finding its four sources.
 * Operands: output, input, per position and tap the input's offset, and its weight, then the addend. The third walker
 * counts positions along the first axis, and the fourth along the second, whose tables start at position `second`.
 */
#ifndef NK_BILINEAR_H
#define NK_BILINEAR_H

#include "access.h"
#include "loops.h"

typedef struct {
    NK_WALK;
    int second, adds;
} nk_bilinear_layer;

NK_INLINE void nk_bilinear(const nk_bilinear_layer *l, const nk_task *shared) {
    const nk_task task = *shared; /* which a store cannot change */
    const int32_t *const offsets = (const int32_t *)(void *)task.operand[2];
    const float *const weights = (const float *)(void *)task.operand[3];
    const ptrdiff_t *const stride = l->loops.run.stride;
    const int lanes = nk_width(l->loops.run.size);
    NK_EACH_PIECE(at, &l->loops, &task) {
        ptrdiff_t from[4];
        nk_vec weight[4];
        NK_UNROLL for (int tap = 0; tap < 4; tap++) {
            const ptrdiff_t a = 2 * at.offset[2] + tap / 2, b = 2 * (l->second + at.offset[3]) + tap % 2;
            from[tap] = at.offset[1] + offsets[a] + offsets[b], weight[tap] = nk_splat(weights[a] * weights[b]);
        }
        NK_ROLLED for (ptrdiff_t next = at.begin; next < at.end; next += NK_LANES) {
            const ptrdiff_t i = nk_start(next, l->loops.run.size);
            nk_vec sum = nk_splat(0.0f);
            if (l->adds) sum = nk_load(l->out_type, task.operand[4], at.offset[4] + i * stride[4], stride[4], lanes);
            NK_UNROLL for (int tap = 0; tap < 4; tap++) {
                const nk_vec v = nk_load(l->in_type, task.operand[1], from[tap] + i * stride[1], stride[1], lanes);
                sum = nk_fma(v, weight[tap], sum);
            }
            nk_store(l->out_type, task.operand[0], at.offset[0] + i * stride[0], stride[0], lanes, sum);
        }
    }
}

#endif
