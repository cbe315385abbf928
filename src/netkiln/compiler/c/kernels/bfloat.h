/* The arithmetic of bfloat16: products of pairs of such values, and sums of 32 bits. float.h defines each name, and
 * all that follows the sums is its own. The depth is even: an odd one is staged with one more channel, of zeros.
 */
#ifndef NK_BFLOAT_H
#define NK_BFLOAT_H

#include "float.h"

typedef nk_vec nk_bfloat_sums, nk_bfloat_factors;

#define nk_bfloat_start nk_float_start
#define nk_bfloat_load_factors nk_float_load_factors
#define nk_bfloat_finish nk_float_finish
#define nk_bfloat_pad nk_float_pad
#define nk_bfloat_unpack nk_float_unpack

NK_INLINE const char *nk_bfloat_accumulate(nk_vec sums[][NK_MAX_VECTORS], int rows, int vectors, const void *from,
                                           const ptrdiff_t apart[], nk_type weight_type, const char *weights) {
    nk_vec w[NK_MAX_VECTORS];
    NK_UNROLL for (int v = 0; v < vectors; v++) memcpy(&w[v], weights + v * NK_BYTES, NK_BYTES);
    NK_UNROLL for (int v = 0; v < vectors; v++) NK_HOLD_VECTOR(w[v]);
    NK_UNROLL for (int r = 0; r < rows; r++) {
        float bits;
        memcpy(&bits, (const char *)from + apart[r] * nk_size(weight_type), sizeof bits);
        const nk_vec pair = nk_splat(bits);
        NK_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = nk_dot_bfloats(sums[r][v], pair, w[v]);
    }
    return weights + vectors * NK_BYTES;
}

/* Rounds `length` values, `stride` apart, into adjacent ones. */
NK_INLINE void nk_narrow_run(char *to, nk_type type, const char *from, ptrdiff_t stride, int length) {
    const int step = length < 2 * NK_LANES ? NK_LANES : 2 * NK_LANES, count = NK_MIN(length, step);
    NK_ROLLED for (ptrdiff_t next = 0; next < length; next += step) {
        const ptrdiff_t at = length % step ? NK_MIN(next, length - count) : next;
        if (type == NK_BFLOAT16 && stride == 1) {
            memcpy(to + 2 * at, from + 2 * at, 2 * (size_t)count);
            continue;
        }
        const nk_vec first = nk_load(type, from, at * stride, stride, nk_width(length));
        const nk_vec second = step > NK_LANES ? nk_load(type, from, (at + NK_LANES) * stride, stride, NK_LANES) : first;
        const nk_vec both = nk_join_bfloats(first, second);
        memcpy(to + 2 * at, &both, 2 * (size_t)count);
    }
}

NK_INLINE void nk_bfloat_stage(const nk_conv_layer *l, char *to, const char *from, ptrdiff_t stride, int length) {
    nk_narrow_run(to, l->in.type, from, stride, length);
}

NK_INLINE void nk_bfloat_stage_pixels(const nk_conv_layer *l, char *to, const char *from, int count) {
    const int channels = l->in.c / l->groups;
    for (ptrdiff_t x = 0; x < count; x++, to += l->depth * l->unit_bytes) {
        nk_bfloat_stage(l, to, from + x * l->in.pixel * nk_size(l->in.type), l->in.channel, channels);
        nk_bfloat_pad(l, to + channels * l->unit_bytes, l->depth - channels);
    }
}

#endif
