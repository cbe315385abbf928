/* Vectors from and to memory of any type and stride. The target's layers are included first. */
#ifndef NK_ACCESS_H
#define NK_ACCESS_H

#include "scalar.h"

/* A constant that a multiply-add adds to. neon/by_lane.h says why it may differ from any other. */
#ifndef NK_ADDEND
#define NK_ADDEND(value) nk_splat(value)
#endif

/* Loads `count` lanes, `stride` apart, starting at element `index`. */
NK_INLINE nk_vec nk_load(nk_type type, const void *base, ptrdiff_t index, ptrdiff_t stride, int count) {
    if (stride == 0 || count == 1) return nk_splat(nk_read(type, base, index));
    if (NK_IS_FLOAT32(type) && stride == 1) {
        const float *from = (const float *)base + index;
        return count == NK_LANES ? nk_load_floats(from) : nk_load_part(from, count);
    }
#ifdef NK_INTEGER_H
    if (type == NK_UINT8 && stride == 1) { /* Under the exponent of 2^23, the low bits of a float count ones. */
        const nk_ints bits = nk_widen((const uint8_t *)base + index, count) | 0x4b000000;
        nk_vec v;
        memcpy(&v, &bits, sizeof v);
        return nk_sub(v, nk_splat(0x1p23f));
    }
#endif
#ifdef NK_BFLOAT16_H
    if (type == NK_BFLOAT16 && stride == 1) return nk_load_bfloats((const uint16_t *)base + index, count);
#endif
    if (NK_HAS(NK_FLOAT16) && type == NK_FLOAT16) {
        if (stride == 1 && count == NK_LANES) return nk_load_halves((const uint16_t *)base + index);
        uint16_t halves[NK_LANES] = {0};
        for (int lane = 0; lane < count; lane++) halves[lane] = ((const uint16_t *)base)[index + lane * stride];
        return nk_load_halves(halves);
    }
    float lanes[NK_LANES] = {0};
    NK_UNROLL for (int lane = 0; lane < count; lane++) lanes[lane] = nk_read(type, base, index + lane * stride);
    return nk_load_floats(lanes);
}

NK_INLINE void nk_store(nk_type type, void *base, ptrdiff_t index, ptrdiff_t stride, int count, nk_vec v) {
    const int whole = stride == 1 && count == NK_LANES;
    if (NK_IS_FLOAT32(type) && whole) {
        nk_store_floats((float *)base + index, v);
#ifdef NK_BFLOAT16_H
    } else if (type == NK_BFLOAT16 && stride == 1) {
        nk_store_bfloats((uint16_t *)base + index, count, v);
#endif
#ifdef NK_INTEGER_H
    } else if (type == NK_UINT8 && stride == 1) { /* Such lanes are whole numbers. As in nk_load, but backwards. */
        const nk_vec biased = nk_add(v, nk_splat(0x1p23f));
        nk_ints bits;
        memcpy(&bits, &biased, sizeof bits);
        bits &= 0xff;
        const nk_bytes bytes = nk_narrow(bits, bits, bits, bits);
        memcpy((uint8_t *)base + index, &bytes, (size_t)count);
#endif
    } else if (NK_HAS(NK_FLOAT16) && type == NK_FLOAT16 && whole) {
        nk_store_halves((uint16_t *)base + index, v);
    } else if (NK_HAS(NK_FLOAT16) && type == NK_FLOAT16) {
        uint16_t halves[NK_LANES];
        nk_store_halves(halves, v);
        for (int lane = 0; lane < count; lane++) ((uint16_t *)base)[index + lane * stride] = halves[lane];
    } else {
        float lanes[NK_LANES];
        nk_store_floats(lanes, v);
        if (NK_IS_FLOAT32(type) && stride == 1) memcpy((float *)base + index, lanes, (size_t)count * sizeof(float));
        else for (int lane = 0; lane < count; lane++) nk_write(type, base, index + lane * stride, lanes[lane]);
    }
}

/* To the nearest bfloat16. */
NK_INLINE nk_vec nk_rounded(nk_vec v) {
#ifdef NK_BFLOAT16_H
    return nk_round_to_bfloats(v);
#else
    float lanes[NK_LANES];
    nk_store_floats(lanes, v);
    for (int lane = 0; lane < NK_LANES; lane++) lanes[lane] = nk_from_bfloat(nk_to_bfloat(lanes[lane]));
    return nk_load_floats(lanes);
#endif
}

/* Runs are covered by vectors of nk_width(length) lanes. The last one is moved back to end with the run, so it
 * computes some elements again, and no kernel needs a second copy of its body for the remainder. */
NK_INLINE int nk_width(ptrdiff_t length) { return (int)NK_MIN(length, NK_LANES); }

NK_INLINE ptrdiff_t nk_start_of(int lanes, ptrdiff_t at, ptrdiff_t length) {
    return length % lanes == 0 ? at : NK_MIN(at, length - NK_MIN(length, lanes));
}

NK_INLINE ptrdiff_t nk_start(ptrdiff_t at, ptrdiff_t length) { return nk_start_of(NK_LANES, at, length); }

#endif
