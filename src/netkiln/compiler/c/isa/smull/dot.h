/* Products of 8-bit values on NEON without a dot product, 32-bit and 64-bit. portable/dot.h and taps.h define each
 * function.
 *
 * Two products are summed in a short before they are widened. That overflows only if all four factors are -128, so
 * planning gives a layer with two such weights side by side to the products of shorts.
 */
#ifndef NK_DOT_H
#define NK_DOT_H

typedef int8_t nk_unit;
#define NK_UNIT_OFFSET 128
#define NK_DEPTH 4

/* Two channels for each of four filters, and then the next two. */
typedef int8x16_t nk_weights;
NK_INLINE nk_weights nk_load_weights(const int8_t *from) { return vld1q_s8(from); }

#ifdef __aarch64__
typedef int16x8x2_t nk_pixel;
NK_INLINE nk_pixel nk_load_pixel(const nk_unit *from) { return vld2q_dup_s16((const int16_t *)(const void *)from); }

NK_INLINE nk_ints nk_dot(nk_ints sum, nk_pixel pixel, nk_weights weights) {
    const int16x8_t first = vmull_s8(vget_low_s8((int8x16_t)pixel.val[0]), vget_low_s8(weights));
    return (nk_ints)vpadalq_s16((int32x4_t)sum, vmlal_high_s8(first, (int8x16_t)pixel.val[1], weights));
}
#else
typedef int16x4x2_t nk_pixel;
NK_INLINE nk_pixel nk_load_pixel(const nk_unit *from) { return vld2_dup_s16((const int16_t *)(const void *)from); }

NK_INLINE nk_ints nk_dot(nk_ints sum, nk_pixel pixel, nk_weights weights) {
    const int16x8_t first = vmull_s8((int8x8_t)pixel.val[0], vget_low_s8(weights));
    return (nk_ints)vpadalq_s16((int32x4_t)sum, vmlal_s8(first, (int8x8_t)pixel.val[1], vget_high_s8(weights)));
}
#endif

#define NK_TAPS 2
#define NK_TAP_VECTORS 2

/* Eight channels of each row. */
typedef struct { int8x8_t first, second; } nk_column;

NK_INLINE nk_column nk_load_taps(const uint8_t *const rows[], int taps, ptrdiff_t at, int count) {
    return (nk_column){(int8x8_t)(nk_load_piece(rows[0] + at, count) ^ 0x80),
                     (int8x8_t)(nk_load_piece(rows[taps - 1] + at, count) ^ 0x80)};
}

NK_INLINE nk_column nk_load_tap_weights(const int8_t *from) { return (nk_column){vld1_s8(from), vld1_s8(from + 8)}; }

NK_INLINE void nk_dot_taps(nk_ints sums[], nk_column values, nk_column weights, int taps) {
    int16x8_t products = vmull_s8(values.first, weights.first);
    if (taps > 1) products = vmlal_s8(products, values.second, weights.second);
    sums[0] = (nk_ints)vaddw_s16((int32x4_t)sums[0], vget_low_s16(products));
    sums[1] = (nk_ints)vaddw_s16((int32x4_t)sums[1], vget_high_s16(products));
}

#endif
