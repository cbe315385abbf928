/* The vector layer for Arm's NEON, 32-bit and 64-bit. portable/vector.h defines each function. */
#ifndef NK_VECTOR_H
#define NK_VECTOR_H

#if !defined(__ARM_NEON) || !defined(__ARM_FEATURE_FMA)
#error "This model was built for a NEON target: compile it for Arm, with the flags in its Makefile"
#endif

#include <arm_neon.h>

#include "../../kernels/scalar.h"
#ifdef __aarch64__
#include "by_lane.h"
#endif

#define NK_LANES 4
typedef float32x4_t nk_vec;

NK_INLINE nk_vec nk_splat(float value) { return vdupq_n_f32(value); }
NK_INLINE nk_vec nk_load_floats(const float *from) { return vld1q_f32(from); }
NK_INLINE void nk_store_floats(float *to, nk_vec v) { vst1q_f32(to, v); }

#if defined(__aarch64__) || defined(__ARM_FP16_FORMAT_IEEE)
NK_INLINE nk_vec nk_load_halves(const uint16_t *from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
NK_INLINE void nk_store_halves(uint16_t *to, nk_vec v) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(v))); }
#else /* 32-bit gcc, unless it is given -mfp16-format=ieee */
NK_INLINE nk_vec nk_load_halves(const uint16_t *from) {
    return (nk_vec){nk_from_half(from[0]), nk_from_half(from[1]), nk_from_half(from[2]), nk_from_half(from[3])};
}

NK_INLINE void nk_store_halves(uint16_t *to, nk_vec v) {
    for (int lane = 0; lane < 4; lane++) to[lane] = nk_to_half(v[lane]);
}
#endif

NK_INLINE nk_vec nk_load_part(const float *from, int count) {
    nk_vec v = vld1q_dup_f32(from);
    if (count > 1) v = vld1q_lane_f32(from + 1, v, 1);
    if (count > 2) v = vld1q_lane_f32(from + 2, v, 2);
    return v;
}

NK_INLINE nk_vec nk_add(nk_vec a, nk_vec b) { return vaddq_f32(a, b); }
NK_INLINE nk_vec nk_sub(nk_vec a, nk_vec b) { return vsubq_f32(a, b); }
NK_INLINE nk_vec nk_mul(nk_vec a, nk_vec b) { return vmulq_f32(a, b); }
NK_INLINE nk_vec nk_div(nk_vec a, nk_vec b) { return a / b; }
NK_INLINE nk_vec nk_fma(nk_vec a, nk_vec b, nk_vec c) { return vfmaq_f32(c, a, b); }
NK_INLINE nk_vec nk_max(nk_vec a, nk_vec b) { return vmaxq_f32(a, b); }
NK_INLINE nk_vec nk_min(nk_vec a, nk_vec b) { return vminq_f32(a, b); }

NK_INLINE nk_vec nk_if_less(nk_vec a, nk_vec b, nk_vec then, nk_vec otherwise) {
    return vbslq_f32(vcltq_f32(a, b), then, otherwise);
}

NK_INLINE void nk_zip(nk_vec a, nk_vec b, nk_vec to[2]) {
    const float32x4x2_t both = vzipq_f32(a, b);
    to[0] = both.val[0], to[1] = both.val[1];
}

NK_INLINE nk_vec nk_bits_to_exponent(nk_vec v) {
    return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(v), 23));
}

#endif
