/* Whole steps of integer products on 64-bit Arm, in place of portable/dot.h's single ones. Both compilers move sums
 * between registers when they are given intrinsics, so these are volatile statements, in an order that suits the cores
 * that run in order.
 *
 * nk_short_steps and each dot.h's nk_byte_steps take `count` adjacent steps, 1 or 4, as float.h's `steps` does.
 */
#ifndef NK_NEON_STEPS_H
#define NK_NEON_STEPS_H

#include "../../kernels/arithmetic.h"

#define NK_WHOLE_STEPS

/* Each row's next four bytes, in the first lane, or its next sixteen. A splat would take the place of a product. */
#define NK_LOAD_ROWS(registers, unit) \
    nk_ints x[NK_MAX_ROWS]; \
    NK_UNROLL for (int r = 0; r < rows; r++) { \
        float one; \
        if (count == 4) memcpy(&x[r], from + apart[r] * (unit), NK_BYTES); \
        else { memcpy(&one, from + apart[r] * (unit), sizeof one); NK_FIRST_LANE(registers, x[r], one); } \
    }

#ifdef __clang__
#define NK_FIRST_LANE(registers, values, one) values = (nk_ints)__builtin_shufflevector( \
    (float32x4_t){one}, (float32x4_t){one}, 0, -1, -1, -1)
#else
#define NK_FIRST_LANE(registers, values, one) __asm__("" : "=" registers(values) : "0"(one))
#endif

/* A short's lane can be only in the first 16 registers. */
#define NK_ADD_SHORT_LANES(sum, weights, values, lane) \
    __asm__ volatile("smlal %0.4s, %1.4h, %2.h[%c3]\n\tsmlal2 %0.4s, %1.8h, %2.h[%c4]" \
                     : "+w"(sum) : "w"(weights), "x"(values), "i"(2 * lane), "i"(2 * lane + 1))

NK_INLINE const char *nk_short_steps(int count, nk_ints sums[][NK_MAX_VECTORS], int rows, int vectors, const char *from,
                                     const ptrdiff_t apart[], const char *weights) {
    NK_LOAD_ROWS("x", 2)
    NK_STEPS_BY_LANE(int8x16_t, NK_ADD_SHORT_LANES, vld1q_s8((const int8_t *)weights + i * NK_BYTES))
    return weights + count * vectors * NK_BYTES;
}

#endif
