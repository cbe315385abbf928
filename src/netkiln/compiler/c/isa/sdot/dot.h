/* Products of 8-bit values on Arm with the dot-product extension, which wants both sides signed.
 * portable/dot.h and taps.h define each function.
 */
#ifndef NK_DOT_H
#define NK_DOT_H

#ifndef __ARM_FEATURE_DOTPROD
#error "This model was built for the neon-dot target: compile it with the flags in its Makefile"
#endif

typedef int8_t nk_unit;
#define NK_UNIT_OFFSET 128
#define NK_DEPTH 8

typedef int8x8_t nk_pixel;
typedef struct { int8x16_t first, second; } nk_weights;
NK_INLINE nk_pixel nk_load_pixel(const nk_unit *from) { return vld1_s8(from); }
NK_INLINE nk_weights nk_load_weights(const int8_t *from) { return (nk_weights){vld1q_s8(from), vld1q_s8(from + 16)}; }

NK_INLINE nk_ints nk_dot(nk_ints sum, nk_pixel pixel, nk_weights weights) {
    return (nk_ints)vdotq_lane_s32(vdotq_lane_s32((int32x4_t)sum, weights.first, pixel, 0), weights.second, pixel, 1);
}

#define NK_TAPS 4

NK_INLINE nk_ints nk_load_taps(const uint8_t *const rows[], int taps, ptrdiff_t at, int count) {
    uint32x4_t words = vdupq_n_u32((uint32_t)nk_load_few(rows[0] + at, count));
    if (taps > 1) words = vsetq_lane_u32((uint32_t)nk_load_few(rows[1] + at, count), words, 1);
    if (taps > 2) words = vsetq_lane_u32((uint32_t)nk_load_few(rows[2] + at, count), words, 2);
    if (taps > 3) words = vsetq_lane_u32((uint32_t)nk_load_few(rows[3] + at, count), words, 3);
    const uint8x16_t transposed = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return (nk_ints)((nk_bytes)vqtbl1q_u8(vreinterpretq_u8_u32(words), transposed) ^ 0x80);
}

NK_INLINE nk_ints nk_load_tap_weights(const int8_t *from) { return (nk_ints)vld1q_s8(from); }

NK_INLINE nk_ints nk_dot_taps(nk_ints sum, nk_ints values, nk_ints weights, int taps) {
    return taps ? (nk_ints)vdotq_s32((int32x4_t)sum, (int8x16_t)values, (int8x16_t)weights) : sum;
}

#endif
