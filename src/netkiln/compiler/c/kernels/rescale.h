/* From 32-bit sums to bytes: clip(((sum * multiplier + 2^(shift - 1)) >> shift) + zero, low, high), exactly.
 * The target's integer layers are included first.
 */
#ifndef NK_RESCALE_H
#define NK_RESCALE_H

#include "access.h"

#define NK_BYTES (4 * NK_LANES)

NK_INLINE nk_ints nk_splat_int(int32_t value) { return (nk_ints){0} + value; }

NK_INLINE nk_ints nk_load_ints(const void *from) {
    nk_ints v;
    memcpy(&v, from, sizeof v);
    return v;
}

NK_INLINE void nk_store_ints(void *to, nk_ints v) { memcpy(to, &v, sizeof v); }

NK_INLINE nk_bytes nk_splat_byte(int value) {
    nk_bytes v;
    memset(&v, value, sizeof v);
    return v;
}

NK_INLINE void nk_store_bytes(uint8_t *to, nk_bytes v, int first, int count) { memcpy(to, (const char *)&v + first, (size_t)count); }

NK_INLINE nk_ints nk_choose(nk_ints mask, nk_ints then, nk_ints otherwise) { return otherwise ^ ((then ^ otherwise) & mask); }

/* Three routes to the same result. Planning takes the first that the layer's largest sum allows. */
typedef enum {
    NK_LOW_PRODUCT,  /* the product fits 32 bits, so no wide multiplier is needed */
    NK_HIGH_PRODUCT, /* all that the lower half of the product holds is shifted out; shifts are stored less 32 */
    NK_LONG_PRODUCT  /* 64 bits, a lane at a time */
} nk_product;

typedef struct {
    nk_product product;
    int lift;                  /* sums are shifted left by this much first */
    int early_zero, late_zero; /* the zero point goes in with the rounding where that cannot overflow */
    int low, high;
    int leaky; /* negative sums have their own multiplier */
    /* A convolution's table has rows of this many: biases, multipliers, those for negative sums, and shifts as bytes. */
    int channels;
} nk_rescaling;

typedef struct {
    nk_ints multiplier, negative, shift, rounding;
} nk_factors;

NK_INLINE nk_factors nk_make_factors(const nk_rescaling *r, nk_ints multiplier, nk_ints negative, nk_ints shift) {
    const nk_ints rounding = r->product == NK_LONG_PRODUCT ? shift : nk_splat_int(2 * r->early_zero + 1) << (shift - 1);
    return (nk_factors){multiplier, negative, shift, rounding};
}

NK_INLINE nk_factors nk_uniform_factors(const nk_rescaling *r, int32_t multiplier, int32_t shift) {
    return nk_make_factors(r, nk_splat_int(multiplier), nk_splat_int(multiplier), nk_splat_int(shift));
}

NK_INLINE nk_factors nk_channel_factors(const nk_rescaling *r, const int32_t *table, ptrdiff_t c) {
    const int32_t *const multipliers = table + r->channels, *const negatives = multipliers + r->leaky * r->channels;
    const nk_ints shift = nk_widen((const uint8_t *)(negatives + r->channels) + c, NK_LANES);
    return nk_make_factors(r, nk_load_ints(multipliers + c), nk_load_ints(negatives + c), shift);
}

/* Everything but the clipping. */
NK_INLINE nk_ints nk_rescale(const nk_rescaling *r, nk_factors f, nk_ints sum) {
    const nk_ints multiplier = r->leaky ? nk_if_negative(sum, f.negative, f.multiplier) : f.multiplier;
    if (r->product == NK_LONG_PRODUCT) {
        int32_t lanes[3][NK_LANES];
        nk_store_ints(lanes[0], sum);
        nk_store_ints(lanes[1], multiplier);
        nk_store_ints(lanes[2], f.shift);
        NK_ROLLED for (int i = 0; i < NK_LANES; i++) {
            const int64_t value = ((int64_t)lanes[0][i] * lanes[1][i] + ((int64_t)1 << (lanes[2][i] - 1))) >> lanes[2][i];
            lanes[0][i] = (int32_t)NK_MIN(NK_MAX(value, -256), 256);
        }
        return nk_load_ints(lanes[0]) + r->late_zero;
    }
    const nk_ints product = r->product == NK_LOW_PRODUCT ? sum * multiplier : nk_high_product((nk_ints)((nk_words)sum << r->lift), multiplier);
    return ((product + f.rounding) >> f.shift) + r->late_zero;
}

NK_INLINE nk_bytes nk_clip(const nk_rescaling *r, const nk_ints values[4]) {
    nk_bytes v = nk_narrow(values[0], values[1], values[2], values[3]);
    if (r->low > 0) v = nk_max_bytes(v, nk_splat_byte(r->low));
    return r->high < 255 ? nk_min_bytes(v, nk_splat_byte(r->high)) : v;
}

/* Rescales and stores `channels` channels for each of `rows` pixels. Narrowing is shared among up to four vectors,
 * and so is the store where the pixels are known to be `touching`. */
NK_INLINE void nk_finish_sums(const nk_rescaling *r, const nk_factors factors[], nk_ints sums[][NK_MAX_VECTORS], int rows,
                              int channels, uint8_t *const to[], int touching) {
    const int vectors = NK_CEIL_DIV(channels, NK_LANES), together = NK_LANES == 1 ? 1 : 4 / vectors;
    NK_UNROLL for (int first = 0; first < rows; first += together) {
        const int count = NK_MIN(together, rows - first);
        nk_ints values[4];
        NK_UNROLL for (int i = 0; i < 4; i++)
            values[i] = i < count * vectors ? nk_rescale(r, factors[i % vectors], sums[first + i / vectors][i % vectors]) : values[0];
#if NK_LANES == 1
        (void)touching;
        NK_UNROLL for (int i = 0; i < channels; i++)
            to[first][i] = (uint8_t)(r->low == 0 && r->high == 255 ? nk_to_byte(values[i]) : NK_MIN(NK_MAX(values[i], r->low), r->high));
#else
        const nk_bytes bytes = nk_clip(r, values);
        if (touching && channels % NK_LANES == 0) nk_store_bytes(to[first], bytes, 0, count * channels);
        else NK_UNROLL for (int i = 0; i < count; i++) nk_store_bytes(to[first + i], bytes, i * vectors * NK_LANES, channels);
#endif
    }
}

/* Loads `count` lanes of bytes or of int32, `stride` apart, starting at element `index`. */
NK_INLINE nk_ints nk_load_lanes(nk_type type, const void *base, ptrdiff_t index, ptrdiff_t stride, int count) {
    const uint8_t *const bytes = (const uint8_t *)base;
    const int32_t *const ints = (const int32_t *)base;
    if (stride == 0) return nk_splat_int(type == NK_UINT8 ? bytes[index] : ints[index]);
    if (stride == 1 && type == NK_UINT8) return nk_widen(bytes + index, count);
    if (stride == 1 && count == NK_LANES) return nk_load_ints(ints + index);
    int32_t lanes[NK_LANES] = {0};
    for (int i = 0; i < count; i++) lanes[i] = type == NK_UINT8 ? bytes[index + i * stride] : ints[index + i * stride];
    return nk_load_ints(lanes);
}

/* Clips and stores `count` lanes of up to four vectors, `stride` apart. */
NK_INLINE void nk_store_clipped(const nk_rescaling *r, uint8_t *to, ptrdiff_t stride, int count, const nk_ints values[4]) {
    uint8_t lanes[NK_BYTES];
    nk_store_bytes(stride == 1 ? to : lanes, nk_clip(r, values), 0, count);
    for (int i = 0; stride != 1 && i < count; i++) to[i * stride] = lanes[i];
}

#endif
