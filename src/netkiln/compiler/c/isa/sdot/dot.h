/* Products of 8-bit values on Arm with the dot-product extension, which wants both sides signed.
 * portable/dot.h and neon/steps.h define each name.
 */
#ifndef NK_DOT_H
#define NK_DOT_H

#ifndef __ARM_FEATURE_DOTPROD
#error "This model was built for the neon-dot target: compile it with the flags in its Makefile"
#endif

#include "../neon/steps.h"

#define NK_UNIT_OFFSET 128

#define NK_ADD_BYTE_LANE(sum, weights, values, lane) \
    __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[" #lane "]" : "+w"(sum) : "w"(weights), "w"(values))

NK_INLINE const char *nk_byte_steps(int count, nk_ints sums[][NK_MAX_VECTORS], int rows, int vectors, const char *from,
                                    const ptrdiff_t apart[], const char *weights) {
    NK_LOAD_ROWS("w", 1)
    NK_STEPS_BY_LANE(int8x16_t, NK_ADD_BYTE_LANE, vld1q_s8((const int8_t *)weights + i * NK_BYTES))
    return weights + count * vectors * NK_BYTES;
}

NK_INLINE nk_ints nk_dot_lanes(nk_ints sum, int8x16_t values, int8x16_t weights) {
    return (nk_ints)vdotq_s32((int32x4_t)sum, values, weights);
}

#include "taps.h"

#endif
