/* Single elements of any type. */
#ifndef NK_SCALAR_H
#define NK_SCALAR_H

#include "base.h"

NK_INLINE uint32_t nk_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

NK_INLINE float nk_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

NK_INLINE float nk_from_half(uint16_t half) {
    const uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = half & 0x7fffu;
    if (rest >= 0x7c00) return nk_from_bits(sign | 0x7f800000u | rest << 13);
    if (rest < 0x0400) return nk_from_bits(sign | nk_bits((float)rest * 0x1p-24f));
    return nk_from_bits(sign | ((rest << 13) + ((127u - 15u) << 23)));
}

/* Rounds to nearest even. Past 65,504 the result is infinite, as on a device. */
NK_INLINE uint16_t nk_to_half(float value) {
    const uint32_t sign = nk_bits(value) >> 16 & 0x8000u, rest = nk_bits(value) & 0x7fffffffu;
    if (rest >= 0x477ff000u) return (uint16_t)(sign | (rest > 0x7f800000u ? 0x7e00u : 0x7c00u));
    /* Adding one half leaves a subnormal's ten bits, rounded, at the bottom of the sum. */
    if (rest < 0x38800000u) return (uint16_t)(sign | (nk_bits(nk_from_bits(rest) + 0.5f) - nk_bits(0.5f)));
    return (uint16_t)(sign | (rest - ((127u - 15u) << 23) + 0xfffu + (rest >> 13 & 1u)) >> 13);
}

NK_INLINE float nk_from_bfloat(uint16_t bfloat) { return nk_from_bits((uint32_t)bfloat << 16); }

/* Rounds to nearest even. A NaN stays one, wherever its payload is. */
NK_INLINE uint16_t nk_to_bfloat(float value) {
    const uint32_t bits = nk_bits(value), rounded = bits + 0x7fffu + (bits >> 16 & 1u);
    return (uint16_t)(((bits & 0x7fffffffu) > 0x7f800000u ? bits | 0x400000u : rounded) >> 16);
}

NK_INLINE int64_t nk_read_integer(nk_type type, const void *base, ptrdiff_t index) {
    switch (type) {
    case NK_INT8: return ((const int8_t *)base)[index];
    case NK_UINT16: return ((const uint16_t *)base)[index];
    case NK_INT16: return ((const int16_t *)base)[index];
    case NK_INT32: return ((const int32_t *)base)[index];
    case NK_INT64: return ((const int64_t *)base)[index];
    default: return ((const uint8_t *)base)[index];
    }
}

NK_INLINE void nk_write_integer(nk_type type, void *base, ptrdiff_t index, int64_t value) {
    switch (type) {
    case NK_BOOL: ((uint8_t *)base)[index] = value != 0; break;
    case NK_UINT16:
    case NK_INT16: ((uint16_t *)base)[index] = (uint16_t)value; break;
    case NK_INT32: ((uint32_t *)base)[index] = (uint32_t)value; break;
    case NK_INT64: ((int64_t *)base)[index] = value; break;
    default: ((uint8_t *)base)[index] = (uint8_t)value; break;
    }
}

NK_INLINE float nk_read(nk_type type, const void *base, ptrdiff_t index) {
    if (type == NK_FLOAT32) return ((const float *)base)[index];
    if (NK_HAS(NK_FLOAT16) && type == NK_FLOAT16) return nk_from_half(((const uint16_t *)base)[index]);
    if (NK_HAS(NK_BFLOAT16) && type == NK_BFLOAT16) return nk_from_bfloat(((const uint16_t *)base)[index]);
    return NK_TYPES >> NK_UINT8 ? (float)nk_read_integer(type, base, index) : 0.0f;
}

/* To an integer type the value is truncated; one that no int64 holds becomes 0, where C leaves it undefined. */
NK_INLINE void nk_write(nk_type type, void *base, ptrdiff_t index, float value) {
    if (type == NK_FLOAT32) ((float *)base)[index] = value;
    else if (NK_HAS(NK_FLOAT16) && type == NK_FLOAT16) ((uint16_t *)base)[index] = nk_to_half(value);
    else if (NK_HAS(NK_BFLOAT16) && type == NK_BFLOAT16) ((uint16_t *)base)[index] = nk_to_bfloat(value);
    else if (NK_HAS(NK_BOOL) && type == NK_BOOL) ((uint8_t *)base)[index] = value != 0.0f;
    else if (NK_TYPES >> NK_UINT8) nk_write_integer(type, base, index, fabsf(value) < 0x1p63f ? (int64_t)value : 0);
}

#endif
