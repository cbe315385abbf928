/* Products of 8-bit values on NEON without a dot product, 32-bit and 64-bit. portable/dot.h and taps.h define each
 * function.
 *
 * Two products are summed in a short before they are widened. That overflows only if all four factors are -128, so
 * planning gives a layer with two such weights side by side to the products of shorts.
 */
#ifndef NK_DOT_H
#define NK_DOT_H

#define NK_UNIT_OFFSET 128

/* A step has two channels in each of four lanes, and then the next two. */
typedef struct { int8x8_t first, second; } nk_pixel;
typedef nk_pixel nk_weights;

NK_INLINE nk_pixel nk_load_pixel(const void *from) {
    const int16x4x2_t pairs = vld2_dup_s16((const int16_t *)from);
    return (nk_pixel){(int8x8_t)pairs.val[0], (int8x8_t)pairs.val[1]};
}

NK_INLINE nk_weights nk_load_weights(const int8_t *from) { return (nk_weights){vld1_s8(from), vld1_s8(from + 8)}; }

#ifdef __aarch64__
#include "../../kernels/inner_products.h"
#include "../neon/steps.h"

NK_INLINE const char *nk_byte_steps(int count, nk_ints sums[][NK_MAX_VECTORS], int rows, int vectors, const char *from,
                                    const ptrdiff_t apart[], const char *weights) {
    nk_pixel x = nk_load_pixel(from + apart[0]);
    NK_UNROLL for (int k = 0; k < count; k++, from += 4, weights += vectors * NK_BYTES) {
        /* These loads take no offset. gcc would keep an address for each step and row, on the stack. */
        __asm__("" : "+r"(from));
        nk_weights w[NK_MAX_VECTORS];
        NK_UNROLL for (int v = 0; v < vectors; v++) w[v] = nk_load_weights((const int8_t *)weights + v * NK_BYTES);
        NK_UNROLL for (int r = 0; r < rows; r++) {
            int16x8_t pairs[NK_MAX_VECTORS];
            NK_UNROLL for (int v = 0; v < vectors; v++)
                __asm__ volatile("smull %0.8h, %1.8b, %2.8b" : "=w"(pairs[v]) : "w"(x.first), "w"(w[v].first));
            NK_UNROLL for (int v = 0; v < vectors; v++)
                __asm__ volatile("smlal %0.8h, %1.8b, %2.8b" : "+w"(pairs[v]) : "w"(x.second), "w"(w[v].second));
            if (r + 1 < rows) x = nk_load_pixel(from + apart[r + 1]);
            else if (k + 1 < count) x = nk_load_pixel(from + 4 + apart[0]);
            NK_UNROLL for (int v = 0; v < vectors; v++)
                __asm__ volatile("sadalp %0.4s, %1.8h" : "+w"(sums[r][v]) : "w"(pairs[v]));
        }
    }
    return weights;
}
#else
typedef int8_t nk_unit;
#define NK_DEPTH 4

NK_INLINE nk_ints nk_dot(nk_ints sum, nk_pixel pixel, nk_weights weights) {
    const int16x8_t pairs = vmlal_s8(vmull_s8(pixel.first, weights.first), pixel.second, weights.second);
    return (nk_ints)vpadalq_s16((int32x4_t)sum, pairs);
}
#endif

#define NK_TAPS 2
#define NK_TAP_VECTORS 2

/* Eight channels of each row. */
typedef nk_pixel nk_column;

NK_INLINE nk_column nk_load_taps(const uint8_t *const rows[], int taps, ptrdiff_t at, int count) {
    return (nk_column){(int8x8_t)(nk_load_piece(rows[0] + at, count) ^ 0x80),
                     (int8x8_t)(nk_load_piece(rows[taps - 1] + at, count) ^ 0x80)};
}

NK_INLINE nk_column nk_load_tap_weights(const int8_t *from) { return nk_load_weights(from); }

NK_INLINE void nk_dot_taps(nk_ints sums[], nk_column values, nk_column weights, int taps) {
    int16x8_t products = vmull_s8(values.first, weights.first);
    if (taps > 1) products = vmlal_s8(products, values.second, weights.second);
    sums[0] = (nk_ints)vaddw_s16((int32x4_t)sums[0], vget_low_s16(products));
    sums[1] = (nk_ints)vaddw_s16((int32x4_t)sums[1], vget_high_s16(products));
}

#endif
