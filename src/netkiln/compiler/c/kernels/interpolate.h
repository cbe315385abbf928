/* Interpolates along one axis, which the third walker counts and the run does not follow.
 * Operands: output, input, then per position and tap the input's offset, and its weight.
 */
#ifndef NK_INTERPOLATE_H
#define NK_INTERPOLATE_H

#include "access.h"
#include "loops.h"

typedef struct {
    NK_WALK;
    int taps;
} nk_interpolate_layer;

NK_INLINE void nk_interpolate(const nk_interpolate_layer *l, const nk_task *task) {
    char *const out = task->operand[0];
    const char *const in = task->operand[1];
    const ptrdiff_t *const stride = l->loops.run.stride;
    const int lanes = nk_width(l->loops.run.size);
    NK_EACH_PIECE(at, &l->loops, task) {
        const int32_t *const offsets = (const int32_t *)(void *)task->operand[2] + at.offset[2] * l->taps;
        const float *const weights = (const float *)(void *)task->operand[3] + at.offset[2] * l->taps;
        NK_ROLLED for (ptrdiff_t next = at.begin; next < at.end; next += NK_LANES) {
            const ptrdiff_t i = nk_start(next, l->loops.run.size);
            nk_vec sum = nk_splat(0.0f);
            NK_UNROLL_TWICE for (int tap = 0; tap < l->taps; tap++) {
                const nk_vec v = nk_load(l->in_type, in, at.offset[1] + offsets[tap] + i * stride[1], stride[1], lanes);
                sum = nk_fma(v, nk_splat(weights[tap]), sum);
            }
            nk_store(l->out_type, out, at.offset[0] + i * stride[0], stride[0], lanes, sum);
        }
    }
}

#endif
