/* Activations and the other functions of one argument. */
#ifndef NK_FUNCTIONS_H
#define NK_FUNCTIONS_H

#include "access.h"

typedef enum {
    NK_IDENTITY, NK_RELU, NK_CLIP, NK_LEAKY, NK_PRELU, NK_THRESHOLD, NK_ELU, NK_CELU, NK_SIGMOID, NK_TANH, NK_SILU,
    NK_MISH, NK_HARD_SIGMOID, NK_HARD_SWISH, NK_GELU, NK_GELU_TANH, NK_SOFTSIGN, NK_AFFINE, NK_ABS, NK_SIGN, NK_EXP,
    NK_RECIPROCAL, NK_SQUARE, NK_IS_NAN, NK_IS_INFINITE, NK_QUANTIZE,
    /* From here on, one lane at a time through libm. */
    NK_SOFTPLUS, NK_LOG, NK_SQRT, NK_POWER, NK_ERF, NK_FLOOR, NK_CEIL, NK_ROUND, NK_SIN, NK_COS
} nk_function_kind;

typedef struct {
    nk_function_kind kind;
    float alpha, beta;
} nk_function;

NK_INLINE nk_vec nk_clamp(nk_vec x, float low, float high) { return nk_min(nk_splat(high), nk_max(nk_splat(low), x)); }
NK_INLINE nk_vec nk_negate(nk_vec x) { return nk_sub(nk_splat(0.0f), x); }
NK_INLINE nk_vec nk_abs(nk_vec x) { return nk_max(nk_negate(x), x); }

/* Splits e^x, for x from -87 to 88, into power * (1 + rest), with power = 2^n. */
NK_INLINE nk_vec nk_exp_parts(nk_vec x, nk_vec *power) {
    /* Adding 1.5 * 2^23 rounds to an integer and leaves it, here with the exponent's bias, in the low bits. */
    const nk_vec magic = nk_splat(0x1.8p23f + 127.0f);
    const nk_vec biased = nk_fma(x, nk_splat(1.44269504f), magic), n = nk_sub(biased, magic);
    const nk_vec r = nk_fma(n, nk_splat(2.12194440e-4f), nk_fma(n, nk_splat(-0.693359375f), x));
    nk_vec series = nk_fma(r, nk_splat(1.0f / 720), nk_splat(1.0f / 120));
    series = nk_fma(series, r, nk_splat(1.0f / 24));
    series = nk_fma(series, r, nk_splat(1.0f / 6));
    series = nk_fma(series, r, nk_splat(0.5f));
    *power = nk_bits_to_exponent(biased);
    return nk_fma(nk_mul(series, r), r, r);
}

/* e^x with x first clamped, for formulas whose result has settled beyond those bounds. */
NK_INLINE nk_vec nk_exp_within(nk_vec x, float low, float high) {
    nk_vec power;
    const nk_vec rest = nk_exp_parts(nk_clamp(x, low, high), &power);
    return nk_fma(rest, power, power);
}

NK_INLINE nk_vec nk_expm1(nk_vec x) {
    nk_vec power;
    const nk_vec rest = nk_exp_parts(nk_clamp(x, -20.0f, 20.0f), &power);
    return nk_fma(rest, power, nk_sub(power, nk_splat(1.0f)));
}

/* The square of e^(x/2) overflows and underflows where e^x does. */
NK_INLINE nk_vec nk_exp(nk_vec x) {
    const nk_vec root = nk_exp_within(nk_mul(x, nk_splat(0.5f)), -60.0f, 60.0f);
    return nk_mul(root, root);
}

/* e^(sign * x) + term, with x first clamped. Many networks end every layer with this, so it takes a shorter way than
 * nk_exp_parts: 2^n times a polynomial that is within 1e-7 of 2^r from -0.5 to 0.5. */
NK_INLINE nk_vec nk_exp_plus(float sign, nk_vec x, float low, float high, float term) {
    const nk_vec magic = nk_splat(0x1.8p23f + 127.0f), log2e = nk_splat(sign * 1.44269504f);
    const nk_vec within = nk_clamp(x, low, high), biased = nk_fma(within, log2e, NK_ADDEND(0x1.8p23f + 127.0f));
    const nk_vec r = nk_fma(within, log2e, nk_sub(magic, biased));
    nk_vec series = nk_fma(r, nk_splat(0.0013264727f), NK_ADDEND(0.009671513f));
    series = nk_fma(series, r, NK_ADDEND(0.055507336f));
    series = nk_fma(series, r, NK_ADDEND(0.24022242f));
    series = nk_fma(nk_fma(series, r, NK_ADDEND(0.693147f)), r, NK_ADDEND(1.0f));
    return nk_fma(series, nk_bits_to_exponent(biased), term == 1.0f ? NK_ADDEND(1.0f) : nk_splat(term));
}

/* factor * sigmoid(x) */
NK_INLINE nk_vec nk_gate(nk_vec factor, nk_vec x) { return nk_div(factor, nk_exp_plus(-1.0f, x, -80.0f, 30.0f, 1.0f)); }

/* max(x, 0) less |x| times the normal distribution's tail. As in Abramowitz and Stegun 7.1.28, the tail is one over the
 * 16th power of a polynomial. This one is fitted to keep the result within 3e-7 before rounding. */
NK_INLINE nk_vec nk_gelu(nk_vec x) {
    const nk_vec size = nk_min(nk_splat(10.0f), nk_abs(x));
    nk_vec sum = nk_fma(size, nk_splat(6.44767866e-6f), nk_splat(4.46981188e-5f));
    sum = nk_fma(sum, size, nk_splat(5.74385062e-5f));
    sum = nk_fma(sum, size, nk_splat(3.40066258e-3f));
    sum = nk_fma(sum, size, nk_splat(2.20889361e-2f));
    sum = nk_fma(sum, size, nk_splat(5.20729205e-2f));
    sum = nk_fma(sum, size, nk_splat(1.04427385f));
    const nk_vec square = nk_mul(sum, sum), fourth = nk_mul(square, square), eighth = nk_mul(fourth, fourth);
    return nk_sub(nk_max(nk_splat(0.0f), x), nk_div(size, nk_mul(eighth, eighth)));
}

NK_INLINE nk_vec nk_prelu(nk_vec x, nk_vec slope) {
    return nk_fma(nk_min(nk_splat(0.0f), x), slope, nk_max(nk_splat(0.0f), x));
}

NK_INLINE float nk_apply_libm(const nk_function *f, float x) {
    switch (f->kind) {
    case NK_SOFTPLUS: return (x > 0.0f ? x : 0.0f) + log1pf(expf(-fabsf(x)));
    case NK_LOG: return logf(x);
    case NK_SQRT: return sqrtf(x);
    case NK_POWER: return powf(x + f->beta, f->alpha);
    case NK_ERF: return erff(x);
    case NK_FLOOR: return floorf(x);
    case NK_CEIL: return ceilf(x);
    case NK_ROUND: return nearbyintf(x);
    case NK_SIN: return sinf(x);
    default: return cosf(x);
    }
}

/* The model sets a bit in NK_FUNCTIONS for each kind that it uses. The compiler then drops the others once, and not
 * again in every step. */
#define NK_IS(wanted) ((NK_FUNCTIONS >> (wanted) & 1) && f->kind == (wanted))

/* Every kind but NK_PRELU, whose slopes belong to channels. */
NK_INLINE nk_vec nk_apply(const nk_function *f, nk_vec x) {
    const nk_vec zero = nk_splat(0.0f), one = nk_splat(1.0f), alpha = nk_splat(f->alpha), beta = nk_splat(f->beta);
    if (NK_IS(NK_IDENTITY)) return x;
    if (NK_IS(NK_RELU)) return nk_max(zero, x);
    if (NK_IS(NK_CLIP)) return nk_clamp(x, f->alpha, f->beta);
    if (NK_IS(NK_LEAKY)) return f->alpha > 0.0f && f->alpha <= 1.0f ? nk_max(nk_mul(x, alpha), x) : nk_prelu(x, alpha);
    if (NK_IS(NK_THRESHOLD)) return nk_if_less(alpha, x, x, zero);
    if (NK_IS(NK_ELU)) return nk_mul(beta, nk_if_less(x, zero, nk_mul(alpha, nk_expm1(x)), x));
    if (NK_IS(NK_CELU)) return nk_if_less(x, zero, nk_mul(alpha, nk_expm1(nk_div(x, alpha))), x);
    if (NK_IS(NK_SIGMOID)) return nk_gate(one, x);
    if (NK_IS(NK_SILU)) return nk_gate(x, x);
    if (NK_IS(NK_TANH)) {
        const nk_vec e = nk_expm1(nk_add(x, x));
        return nk_div(e, nk_add(e, nk_splat(2.0f)));
    }
    if (NK_IS(NK_MISH)) { /* tanh(log(1 + e)) = n / (n + 2), with n = e (e + 2) */
        const nk_vec e = nk_exp_plus(1.0f, x, -80.0f, 20.0f, 0.0f), n = nk_mul(e, nk_add(e, nk_splat(2.0f)));
        return nk_mul(x, nk_div(n, nk_add(n, nk_splat(2.0f))));
    }
    if (NK_IS(NK_HARD_SIGMOID)) return nk_clamp(nk_fma(x, alpha, beta), 0.0f, 1.0f);
    if (NK_IS(NK_HARD_SWISH)) return nk_mul(x, nk_clamp(nk_fma(x, alpha, beta), 0.0f, 1.0f));
    if (NK_IS(NK_GELU)) return nk_gelu(x);
    if (NK_IS(NK_GELU_TANH))
        return nk_gate(x, nk_mul(x, nk_fma(nk_mul(x, x), nk_splat(0.07135481f), nk_splat(1.59576912f))));
    if (NK_IS(NK_SOFTSIGN)) return nk_div(x, nk_add(one, nk_abs(x)));
    if (NK_IS(NK_AFFINE)) return nk_fma(x, alpha, beta);
    if (NK_IS(NK_ABS)) return nk_abs(x);
    if (NK_IS(NK_SIGN)) return nk_if_less(zero, x, one, nk_if_less(x, zero, nk_splat(-1.0f), x));
    if (NK_IS(NK_EXP)) return nk_exp(x);
    if (NK_IS(NK_RECIPROCAL)) return nk_div(one, x);
    if (NK_IS(NK_SQUARE)) return nk_mul(x, x);
    if (NK_IS(NK_QUANTIZE)) { /* to steps of alpha, with beta as zero. Adding 1.5 * 2^23 rounds to an integer. */
        const nk_vec within = nk_min(nk_max(nk_div(x, alpha), nk_splat(-f->beta)), nk_splat(255.0f - f->beta));
        return nk_sub(nk_add(within, nk_splat(0x1.8p23f)), nk_splat(0x1.8p23f - f->beta));
    }
    if (NK_IS(NK_IS_NAN)) return nk_if_less(x, one, zero, nk_if_less(zero, x, zero, one));
    if (NK_IS(NK_IS_INFINITE)) { /* alpha for infinity, and beta for its negative */
        const nk_vec largest = nk_splat(0x1.fffffep127f);
        return nk_if_less(largest, x, alpha, nk_if_less(x, nk_negate(largest), beta, zero));
    }
    float lanes[NK_LANES];
    nk_store_floats(lanes, x);
    NK_ROLLED for (int lane = 0; lane < NK_LANES * (NK_FUNCTIONS >> NK_SOFTPLUS != 0); lane++)
        lanes[lane] = nk_apply_libm(f, lanes[lane]);
    return nk_load_floats(lanes);
}

#endif
