/* Products of 8-bit values on Arm with the matrix extension: two pixels by two filters, eight channels deep. It takes
 * unsigned pixels as they are. portable/dot.h defines each function.
 */
#ifndef NK_DOT_H
#define NK_DOT_H

#ifndef __ARM_FEATURE_MATMUL_INT8
#error "This model was built for the neon-i8mm target: compile it with the flags in its Makefile"
#endif

typedef uint8_t nk_unit;
#define NK_UNIT_OFFSET 0
#define NK_DEPTH 8
#define NK_PAIRS_ROWS

typedef uint8x16_t nk_pixel;
typedef struct { int8x16_t first, second; } nk_weights;
NK_INLINE nk_weights nk_load_weights(const int8_t *from) { return (nk_weights){vld1q_s8(from), vld1q_s8(from + 16)}; }

NK_INLINE nk_pixel nk_load_pixels(const nk_unit *upper, const nk_unit *lower) {
    return vcombine_u8(vld1_u8(upper), vld1_u8(lower));
}

NK_INLINE void nk_dot_rows(nk_ints *upper, nk_ints *lower, nk_pixel pixels, nk_weights weights) {
    __asm__("usmmla %0.4s, %1.16b, %2.16b" : "+w"(*upper) : "w"(pixels), "w"(weights.first));
    __asm__("usmmla %0.4s, %1.16b, %2.16b" : "+w"(*lower) : "w"(pixels), "w"(weights.second));
}

/* The products keep two channels of both pixels in a vector. */
NK_INLINE void nk_exchange(nk_ints *upper, nk_ints *lower) {
    const int64x2_t a = (int64x2_t)*upper, b = (int64x2_t)*lower;
    *upper = (nk_ints)vzip1q_s64(a, b), *lower = (nk_ints)vzip2q_s64(a, b);
}

NK_INLINE nk_ints nk_dot_lanes(nk_ints sum, int8x16_t values, int8x16_t weights) {
    return (nk_ints)vusdotq_s32((int32x4_t)sum, (uint8x16_t)values, weights);
}

#include "../sdot/taps.h"

#endif
