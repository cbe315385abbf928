/* The vector layer for x86 with AVX-512. portable/vector.h defines each function. */
#ifndef NK_VECTOR_H
#define NK_VECTOR_H

/* A test on a CPU without AVX-512 supplies the intrinsics itself. */
#ifndef NK_EMULATED_INTRINSICS
#if !defined(__AVX512F__) || !defined(__AVX512BW__) || !defined(__AVX512VL__)
#error "This model was built for an AVX-512 target: compile it with the flags in its Makefile"
#endif
#include <immintrin.h>
#define NK_X86_VECTORS
#endif

#include "../../kernels/scalar.h"

#define NK_LANES 16
typedef __m512 nk_vec;

NK_INLINE nk_vec nk_splat(float value) { return _mm512_set1_ps(value); }
NK_INLINE nk_vec nk_load_floats(const float *from) { return _mm512_loadu_ps(from); }
NK_INLINE void nk_store_floats(float *to, nk_vec v) { _mm512_storeu_ps(to, v); }

NK_INLINE nk_vec nk_load_halves(const uint16_t *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(const void *)from));
}

NK_INLINE void nk_store_halves(uint16_t *to, nk_vec v) {
    _mm256_storeu_si256((__m256i *)(void *)to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

NK_INLINE nk_vec nk_load_part(const float *from, int count) {
    return _mm512_maskz_loadu_ps((uint16_t)((1u << count) - 1u), from);
}

NK_INLINE nk_vec nk_add(nk_vec a, nk_vec b) { return _mm512_add_ps(a, b); }
NK_INLINE nk_vec nk_sub(nk_vec a, nk_vec b) { return _mm512_sub_ps(a, b); }
NK_INLINE nk_vec nk_mul(nk_vec a, nk_vec b) { return _mm512_mul_ps(a, b); }
NK_INLINE nk_vec nk_div(nk_vec a, nk_vec b) { return _mm512_div_ps(a, b); }
NK_INLINE nk_vec nk_fma(nk_vec a, nk_vec b, nk_vec c) { return _mm512_fmadd_ps(a, b, c); }
NK_INLINE nk_vec nk_max(nk_vec a, nk_vec b) { return _mm512_max_ps(a, b); }
NK_INLINE nk_vec nk_min(nk_vec a, nk_vec b) { return _mm512_min_ps(a, b); }

NK_INLINE nk_vec nk_if_less(nk_vec a, nk_vec b, nk_vec then, nk_vec otherwise) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), otherwise, then);
}

NK_INLINE void nk_zip(nk_vec a, nk_vec b, nk_vec to[2]) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_setr_epi32(8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    to[0] = _mm512_permutex2var_ps(a, low, b), to[1] = _mm512_permutex2var_ps(a, high, b);
}

NK_INLINE nk_vec nk_bits_to_exponent(nk_vec v) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(v), 23));
}

#endif
