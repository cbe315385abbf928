/* Values of bfloat16 on x86 with AVX-512 BF16. These instructions round to nearest even, and take subnormals as zero.
 * A vector of pairs is held as an nk_vec, with two values in each lane, the first in its low half.
 */
#ifndef NK_BFLOAT16_H
#define NK_BFLOAT16_H

NK_INLINE __m256i nk_to_bfloats(nk_vec v) { return (__m256i)_mm512_cvtneps_pbh(v); }

NK_INLINE nk_vec nk_from_bfloats(__m256i v) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(v), 16));
}

NK_INLINE nk_vec nk_round_to_bfloats(nk_vec v) { return nk_from_bfloats(nk_to_bfloats(v)); }

/* The first `count` lanes; no memory is touched past them. */
NK_INLINE nk_vec nk_load_bfloats(const uint16_t *from, int count) {
    if (count == NK_LANES) return nk_from_bfloats(_mm256_loadu_si256((const __m256i *)(const void *)from));
    return nk_from_bfloats(_mm256_maskz_loadu_epi16((uint16_t)((1u << count) - 1u), from));
}

NK_INLINE void nk_store_bfloats(uint16_t *to, int count, nk_vec v) {
    const __m256i bfloats = nk_to_bfloats(v);
    memcpy(to, &bfloats, 2 * (size_t)count);
}

/* Rounds both, into one vector that holds all of `first` and then all of `second`. */
NK_INLINE nk_vec nk_join_bfloats(nk_vec first, nk_vec second) { return (nk_vec)_mm512_cvtne2ps_pbh(second, first); }

/* Rounds both, into pairs of a lane of each. */
NK_INLINE nk_vec nk_pair_bfloats(nk_vec first, nk_vec second) {
    static const uint16_t order[32] = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                       8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return (nk_vec)_mm512_permutexvar_epi16(_mm512_loadu_si512(order), (__m512i)nk_join_bfloats(first, second));
}

/* Adds to each lane of `sum` the products of its two pairs. */
NK_INLINE nk_vec nk_dot_bfloats(nk_vec sum, nk_vec a, nk_vec b) {
#ifdef NK_IN_PLACE
    NK_IN_PLACE("vdpbf16ps", "v", sum, a, b);
    return sum;
#else
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#endif
}

#endif
