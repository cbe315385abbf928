/* Products of 8-bit values on Arm with the dot-product extension, which wants both sides signed.
 * portable/dot.h defines each function.
 */
#ifndef NK_DOT_H
#define NK_DOT_H

#ifndef __ARM_FEATURE_DOTPROD
#error "This model was built for the neon-dot target: compile it with the flags in its Makefile"
#endif

typedef int8_t nk_unit;
#define NK_UNIT_OFFSET 128
#define NK_DEPTH 4

/* As a float, a pixel is loaded into a first lane alone. No intrinsic does that, and a splat costs a product. */
typedef float nk_pixel;
typedef int8x16_t nk_weights;
NK_INLINE nk_weights nk_load_weights(const int8_t *from) { return vld1q_s8(from); }

NK_INLINE nk_pixel nk_load_pixel(const nk_unit *from) {
    nk_pixel pixel;
    memcpy(&pixel, from, sizeof pixel);
    return pixel;
}

NK_INLINE nk_ints nk_dot(nk_ints sum, nk_pixel pixel, nk_weights weights) {
    __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(weights), "w"(pixel));
    return sum;
}

/* For by_lane.h. */
#define NK_ADD_DOT_LANE(sum, weights, values, lane) \
    __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[" #lane "]" : "+w"(sum) : "w"(weights), "w"(values))

NK_INLINE nk_ints nk_dot_lanes(nk_ints sum, int8x16_t values, int8x16_t weights) {
    return (nk_ints)vdotq_s32((int32x4_t)sum, values, weights);
}

#include "taps.h"

#endif
