/* Products of 8-bit values on Arm with the matrix extension: two pixels by two filters, eight channels deep. It takes
 * unsigned pixels as they are. portable/dot.h and neon/steps.h define each name.
 */
#ifndef NK_DOT_H
#define NK_DOT_H

#ifndef __ARM_FEATURE_MATMUL_INT8
#error "This model was built for the neon-i8mm target: compile it with the flags in its Makefile"
#endif

#include "../neon/steps.h"

#define NK_UNIT_OFFSET 0

/* The products keep two filters' sums for both pixels in one vector, so product.h has this turn each two rows to that
 * order and back. An odd row out is paired with a copy of itself. */
#define nk_integer_exchanges 1
NK_INLINE void nk_integer_exchange(nk_ints sums[][NK_MAX_VECTORS], int rows, int vectors, int before) {
    NK_EACH_SUM(NK_CEIL_DIV(rows, 2), vectors) {
        const int64x2_t a = (int64x2_t)sums[2 * r][v], b = (int64x2_t)sums[2 * r + (2 * r + 1 < rows || !before)][v];
        sums[2 * r][v] = (nk_ints)vzip1q_s64(a, b), sums[2 * r + 1][v] = (nk_ints)vzip2q_s64(a, b);
    }
}

NK_INLINE const char *nk_byte_steps(int count, nk_ints sums[][NK_MAX_VECTORS], int rows, int vectors, const char *from,
                                    const ptrdiff_t apart[], const char *weights) {
    NK_UNROLL for (int k = 0; k < count; k++, from += 8) {
        uint8x16_t pixels[NK_MAX_ROWS / 2];
        int8x16_t w[2 * NK_MAX_VECTORS];
        NK_UNROLL for (int r = 0; r < rows; r += 2) {
            const uint8_t *const bytes = (const uint8_t *)from;
            pixels[r / 2] = vcombine_u8(vld1_u8(bytes + apart[r]), vld1_u8(bytes + apart[NK_MIN(r + 1, rows - 1)]));
        }
        NK_UNROLL for (int i = 0; i < 2 * vectors; i++, weights += NK_BYTES) w[i] = vld1q_s8((const int8_t *)weights);
        NK_EACH_SUM(NK_CEIL_DIV(rows, 2), 2 * vectors) {
            nk_ints *const sum = &sums[2 * r + v % 2][v / 2];
            __asm__ volatile("usmmla %0.4s, %1.16b, %2.16b" : "+w"(*sum) : "w"(pixels[r]), "w"(w[v]));
        }
    }
    return weights;
}

NK_INLINE nk_ints nk_dot_lanes(nk_ints sum, int8x16_t values, int8x16_t weights) {
    return (nk_ints)vusdotq_s32((int32x4_t)sum, (uint8x16_t)values, weights);
}

#include "../sdot/taps.h"

#endif
