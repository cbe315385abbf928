/* The vector layer in plain C11: a vector is one float. This file also defines what the other targets' layers do. */
#ifndef NK_VECTOR_H
#define NK_VECTOR_H

#include "../../kernels/scalar.h"

#define NK_LANES 1
typedef float nk_vec;

NK_INLINE nk_vec nk_splat(float value) { return value; }
NK_INLINE nk_vec nk_load_floats(const float *from) { return *from; }
NK_INLINE void nk_store_floats(float *to, nk_vec v) { *to = v; }
NK_INLINE nk_vec nk_load_halves(const uint16_t *from) { return nk_from_half(*from); }
NK_INLINE void nk_store_halves(uint16_t *to, nk_vec v) { *to = nk_to_half(v); }

/* The first `count` lanes; no memory is touched past them. */
NK_INLINE nk_vec nk_load_part(const float *from, int count) { return count > 0 ? *from : 0.0f; }

NK_INLINE nk_vec nk_add(nk_vec a, nk_vec b) { return a + b; }
NK_INLINE nk_vec nk_sub(nk_vec a, nk_vec b) { return a - b; }
NK_INLINE nk_vec nk_mul(nk_vec a, nk_vec b) { return a * b; }
NK_INLINE nk_vec nk_div(nk_vec a, nk_vec b) { return a / b; }
#ifdef FP_FAST_FMAF
NK_INLINE nk_vec nk_fma(nk_vec a, nk_vec b, nk_vec c) { return fmaf(a, b, c); }
#else
NK_INLINE nk_vec nk_fma(nk_vec a, nk_vec b, nk_vec c) { return a * b + c; }
#endif

/* A NaN in `b` comes through, so that an activation does not hide it. */
NK_INLINE nk_vec nk_max(nk_vec a, nk_vec b) { return a > b ? a : b; }
NK_INLINE nk_vec nk_min(nk_vec a, nk_vec b) { return a < b ? a : b; }

NK_INLINE nk_vec nk_if_less(nk_vec a, nk_vec b, nk_vec then, nk_vec otherwise) { return a < b ? then : otherwise; }

/* a0 b0 a1 b1 and so on, across both results. */
NK_INLINE void nk_zip(nk_vec a, nk_vec b, nk_vec to[2]) { to[0] = a, to[1] = b; }

/* Moves the low bits of each lane into its exponent. */
NK_INLINE nk_vec nk_bits_to_exponent(nk_vec v) { return nk_from_bits(nk_bits(v) << 23); }

#endif
