/* Products of 8-bit values on x86 with VNNI, four at a time. portable/dot.h and taps.h define each function. */
#ifndef NK_DOT_H
#define NK_DOT_H

typedef uint8_t nk_unit;
#define NK_UNIT_OFFSET 0
#define NK_DEPTH 4

typedef nk_ints nk_pixel;
typedef nk_ints nk_weights;
NK_INLINE nk_pixel nk_load_pixel(const nk_unit *from) { return (nk_ints){0} + (int32_t)nk_load_few(from, 4); }

NK_INLINE nk_weights nk_load_weights(const int8_t *from) {
    nk_weights weights;
    memcpy(&weights, from, sizeof weights);
    return weights;
}

NK_INLINE nk_ints nk_dot(nk_ints sum, nk_pixel pixel, nk_weights weights) {
#if defined(NK_IN_PLACE) && NK_LANES == 16
    NK_IN_PLACE("vpdpbusd", "v", sum, pixel, weights);
    return sum;
#elif defined(NK_IN_PLACE)
    NK_IN_PLACE("%{vex%} vpdpbusd", "x", sum, pixel, weights);
    return sum;
#elif NK_LANES == 16
    return (nk_ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)pixel, (__m512i)weights);
#else
    return (nk_ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)pixel, (__m256i)weights);
#endif
}

#define NK_TAPS 4
#define NK_TAP_VECTORS 1

typedef nk_ints nk_column;

NK_INLINE nk_column nk_load_taps(const uint8_t *const rows[], int taps, ptrdiff_t at, int count) {
    nk_ints words = nk_widen(rows[0] + at, count);
    NK_UNROLL for (int tap = 1; tap < taps; tap++) words = nk_insert_bytes(words, rows[tap] + at, count, tap);
    return words;
}

NK_INLINE nk_column nk_load_tap_weights(const int8_t *from) { return nk_load_weights(from); }
NK_INLINE void nk_dot_taps(nk_ints sums[], nk_column values, nk_column weights, int taps) {
    if (taps) sums[0] = nk_dot(sums[0], values, weights);
}

#endif
