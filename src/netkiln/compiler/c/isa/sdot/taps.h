/* Depthwise products on Arm through nk_dot_lanes, which adds the four products in each lane: a lane holds one channel
 * of four rows. portable/taps.h defines each function.
 */
#ifndef NK_TAPS_SDOT_H
#define NK_TAPS_SDOT_H

#define NK_TAPS 4
#define NK_TAP_VECTORS 2

typedef struct { int8x16_t low, high; } nk_column;

/* Two rows, byte by byte. The intrinsic takes whole registers, and gcc would spend an instruction to fill each. */
NK_INLINE int16x8_t nk_zip_rows(const uint8_t *first, const uint8_t *second, int count) {
    uint8x16_t both;
    const uint8x8_t a = nk_load_piece(first, count), b = nk_load_piece(second, count);
    __asm__("zip1 %0.16b, %1.16b, %2.16b" : "=w"(both) : "w"(a), "w"(b));
    return (int16x8_t)(both ^ NK_UNIT_OFFSET);
}

/* A row that is absent has weights of zero, so any other can stand for it. */
NK_INLINE nk_column nk_load_taps(const uint8_t *const rows[], int taps, ptrdiff_t at, int count) {
    const int16x8_t upper = nk_zip_rows(rows[0] + at, rows[taps > 1] + at, count);
    const int16x8_t lower = taps > 2 ? nk_zip_rows(rows[2] + at, rows[taps - 1] + at, count) : upper;
    return (nk_column){(int8x16_t)vzip1q_s16(upper, lower), (int8x16_t)vzip2q_s16(upper, lower)};
}

NK_INLINE nk_column nk_load_tap_weights(const int8_t *from) { return (nk_column){vld1q_s8(from), vld1q_s8(from + 16)}; }

NK_INLINE void nk_dot_taps(nk_ints sums[], nk_column values, nk_column weights, int taps) {
    if (!taps) return;
    sums[0] = nk_dot_lanes(sums[0], values.low, weights.low);
    sums[1] = nk_dot_lanes(sums[1], values.high, weights.high);
}

#endif
