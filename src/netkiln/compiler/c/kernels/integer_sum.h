/* Weighted sums of integers: interpolation along one axis, which the third walker counts and the run does not follow,
 * or a reduction. Operands: output, input, and for interpolation per position and tap the input's offset and weight.
 * Tensors are bytes, or int32 between two passes.
 */
#ifndef NK_INTEGER_SUM_H
#define NK_INTEGER_SUM_H

#include "loops.h"
#include "rescale.h"

typedef struct {
    NK_WALK;
    int taps;         /* 0 for a reduction */
    nk_loops reduced; /* walks the input */
    int32_t bias;     /* takes the zero point away */
    nk_rescaling rescaling;
} nk_integer_sum_layer;

NK_INLINE void nk_integer_sum(const nk_integer_sum_layer *l, const nk_task *task) {
    char *const out = task->operand[0];
    const char *const in = task->operand[1];
    const int32_t *const offsets = (const int32_t *)(void *)task->operand[2];
    const int32_t *const weights = (const int32_t *)(void *)task->operand[3];
    const nk_rescaling *r = &l->rescaling;
    const ptrdiff_t *const stride = l->loops.run.stride;
    const int lanes = nk_width(l->loops.run.size);
    NK_EACH_PIECE(at, &l->loops, task) {
        NK_ROLLED for (ptrdiff_t next = at.begin; next < at.end; next += NK_LANES) {
            const ptrdiff_t i = nk_start(next, l->loops.run.size), start = at.offset[1] + i * stride[1];
            const ptrdiff_t to = at.offset[0] + i * stride[0];
            nk_ints sum = nk_splat_int(l->bias);
            NK_UNROLL_TWICE for (int tap = 0; tap < l->taps; tap++) {
                const ptrdiff_t entry = at.offset[2] * l->taps + tap;
                sum += nk_load_lanes(l->in_type, in, start + offsets[entry], stride[1], lanes) * weights[entry];
            }
            NK_EACH_UNIT(row, &l->reduced, {0, l->reduced.rows}) {
                const ptrdiff_t first = start + row.offset[0];
                NK_ROLLED for (ptrdiff_t k = 0; k < l->reduced.run.size; k++)
                    sum += nk_load_lanes(l->in_type, in, first + k * l->reduced.run.stride[0], stride[1], lanes);
            }
            if (l->out_type == NK_INT32) {
                int32_t sums[NK_LANES];
                nk_store_ints(sums, sum);
                for (int lane = 0; lane < lanes; lane++) ((int32_t *)(void *)out)[to + lane * stride[0]] = sums[lane];
            } else {
                sum = nk_rescale(r, nk_uniform_factors(r, r->multiplier, r->shift), sum);
                const nk_ints values[4] = {sum, sum, sum, sum};
                nk_store_clipped(r, (uint8_t *)out + to, stride[0], lanes, values);
            }
        }
    }
}

#endif
