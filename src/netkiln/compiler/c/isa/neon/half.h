/* Vectors of eight halves, on Arm with the FP16 extension. Each function does what its namesake in vector.h does. */
#ifndef NK_HALF_VECTOR_H
#define NK_HALF_VECTOR_H

#ifndef __ARM_FEATURE_FP16_VECTOR_ARITHMETIC
#error "This model computes in FP16: compile it with the flags in its Makefile"
#endif

#define NK_HALF_LANES 8
typedef float16x8_t nk_halves;

#define NK_HALF_ADDEND(value) NK_FRESH(nk_halves, value, value, value, value, value, value, value, value)
NK_INLINE nk_halves nk_half_splat(float value) { return vdupq_n_f16((float16_t)value); }

/* The first `count` lanes; no memory is touched past them. */
NK_INLINE nk_halves nk_half_load(const void *base, ptrdiff_t index, int count) {
    const uint16_t *const from = (const uint16_t *)base + index;
    if (count == NK_HALF_LANES) return vreinterpretq_f16_u16(vld1q_u16(from));
    uint16x8_t bits = vdupq_n_u16(0);
    memcpy(&bits, from, 2 * (size_t)count);
    return vreinterpretq_f16_u16(bits);
}

NK_INLINE void nk_half_store(void *base, ptrdiff_t index, int count, nk_halves v) {
    if (count == NK_HALF_LANES) vst1q_u16((uint16_t *)base + index, vreinterpretq_u16_f16(v));
    else memcpy((uint16_t *)base + index, &v, 2 * (size_t)count);
}

NK_INLINE nk_halves nk_half_add(nk_halves a, nk_halves b) { return vaddq_f16(a, b); }
NK_INLINE nk_halves nk_half_sub(nk_halves a, nk_halves b) { return vsubq_f16(a, b); }
NK_INLINE nk_halves nk_half_mul(nk_halves a, nk_halves b) { return vmulq_f16(a, b); }
NK_INLINE nk_halves nk_half_fma(nk_halves a, nk_halves b, nk_halves c) { return vfmaq_f16(c, a, b); }
NK_INLINE nk_halves nk_half_max(nk_halves a, nk_halves b) { return vmaxq_f16(a, b); }
NK_INLINE nk_halves nk_half_min(nk_halves a, nk_halves b) { return vminq_f16(a, b); }

NK_INLINE nk_halves nk_half_bits_to_exponent(nk_halves v) {
    return vreinterpretq_f16_u16(vshlq_n_u16(vreinterpretq_u16_f16(v), 10));
}

/* An estimate and one of Newton's steps, in a quarter of a division's time. That of infinity is 0. */
NK_INLINE nk_halves nk_half_reciprocal(nk_halves v) {
    const nk_halves estimate = vrecpeq_f16(v);
    return vmulq_f16(estimate, vrecpsq_f16(estimate, v));
}

NK_INLINE void nk_widen_halves(nk_halves v, nk_vec to[2]) {
    to[0] = vcvt_f32_f16(vget_low_f16(v)), to[1] = vcvt_high_f32_f16(v);
}

NK_INLINE nk_halves nk_narrow_floats(const nk_vec v[2]) { return vcvt_high_f16_f32(vcvt_f16_f32(v[0]), v[1]); }

/* For by_lane.h: the inputs of up to four steps. A half's lane can come only from the first 16 registers. */
typedef float16x4_t nk_four_halves;
typedef float16_t __attribute__((may_alias)) nk_one_half;

NK_INLINE nk_four_halves nk_load_half_steps(const uint16_t *from, int count) {
    if (count > 1) return vreinterpret_f16_u16(vld1_u16(from));
    nk_four_halves values;
    NK_LOAD_LANE("x", values, *(const nk_one_half *)from);
    return values;
}

/* Keeps a tile's sums out of those registers. gcc would else copy an input there before each multiply-add. */
NK_INLINE void nk_free_low_registers(int sums) {
#ifndef __clang__
    __asm__ volatile("" ::: "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10");
    if (sums <= 18) __asm__ volatile("" ::: "v11", "v12", "v13");
#endif
    (void)sums;
}

#define NK_ADD_HALF_LANE(...) NK_ADD_LANE(vfmaq_lane_f16, "%0.8h, %1.8h, %2.h", "x", __VA_ARGS__)

#endif
