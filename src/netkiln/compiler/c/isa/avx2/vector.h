/* The vector layer for x86 with AVX2, FMA and F16C. portable/vector.h defines each function. */
#ifndef NK_VECTOR_H
#define NK_VECTOR_H

#if !defined(__AVX2__) || !defined(__FMA__) || !defined(__F16C__)
#error "This model was built for an AVX2 target: compile it with the flags in its Makefile"
#endif

#include <immintrin.h>
#define NK_X86_VECTORS

#include "../../kernels/scalar.h"

#define NK_LANES 8
typedef __m256 nk_vec;

NK_INLINE nk_vec nk_splat(float value) { return _mm256_set1_ps(value); }
NK_INLINE nk_vec nk_load_floats(const float *from) { return _mm256_loadu_ps(from); }
NK_INLINE void nk_store_floats(float *to, nk_vec v) { _mm256_storeu_ps(to, v); }

NK_INLINE nk_vec nk_load_halves(const uint16_t *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(const void *)from));
}

NK_INLINE void nk_store_halves(uint16_t *to, nk_vec v) {
    _mm_storeu_si128((__m128i *)(void *)to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

NK_INLINE nk_vec nk_load_part(const float *from, int count) {
    const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    return _mm256_maskload_ps(from, _mm256_cmpgt_epi32(_mm256_set1_epi32(count), lanes));
}

NK_INLINE nk_vec nk_add(nk_vec a, nk_vec b) { return _mm256_add_ps(a, b); }
NK_INLINE nk_vec nk_sub(nk_vec a, nk_vec b) { return _mm256_sub_ps(a, b); }
NK_INLINE nk_vec nk_mul(nk_vec a, nk_vec b) { return _mm256_mul_ps(a, b); }
NK_INLINE nk_vec nk_div(nk_vec a, nk_vec b) { return _mm256_div_ps(a, b); }
NK_INLINE nk_vec nk_fma(nk_vec a, nk_vec b, nk_vec c) { return _mm256_fmadd_ps(a, b, c); }
NK_INLINE nk_vec nk_max(nk_vec a, nk_vec b) { return _mm256_max_ps(a, b); }
NK_INLINE nk_vec nk_min(nk_vec a, nk_vec b) { return _mm256_min_ps(a, b); }

NK_INLINE nk_vec nk_if_less(nk_vec a, nk_vec b, nk_vec then, nk_vec otherwise) {
    return _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
}

NK_INLINE void nk_zip(nk_vec a, nk_vec b, nk_vec to[2]) {
    const nk_vec low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    to[0] = _mm256_permute2f128_ps(low, high, 0x20);
    to[1] = _mm256_permute2f128_ps(low, high, 0x31);
}

NK_INLINE nk_vec nk_bits_to_exponent(nk_vec v) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(v), 23));
}

#endif
