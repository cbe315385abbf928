/* From floats to bytes: x / scale, rounded to nearest even, plus the zero point, saturated. Operands: output, input. */
#ifndef NK_QUANTIZE_H
#define NK_QUANTIZE_H

#include "loops.h"
#include "rescale.h"

typedef struct {
    nk_type in_type;
    float scale;
    int zero;
    nk_loops loops;
} nk_quantize_layer;

NK_INLINE nk_ints nk_quantize_lanes(const nk_quantize_layer *l, nk_vec x) {
    /* Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits. */
    const float magic = 0x1.8p23f;
    const nk_vec within = nk_min(nk_max(nk_div(x, nk_splat(l->scale)), nk_splat(-256.0f)), nk_splat(256.0f));
    const nk_vec biased = nk_add(within, nk_splat(magic));
    return (nk_ints)((nk_words)nk_load_ints(&biased) - (nk_bits(magic) - (uint32_t)l->zero));
}

NK_INLINE void nk_quantize(const nk_quantize_layer *l, const nk_task *task) {
    static const nk_rescaling every_byte = {.high = 255};
    uint8_t *const out = (uint8_t *)task->operand[0];
    const char *const in = task->operand[1];
    const ptrdiff_t *const stride = l->loops.run.stride, length = l->loops.run.size;
    const int count = (int)NK_MIN(length, NK_BYTES);
    const nk_range units = nk_units(&l->loops, task);

    for (int unit = units.first; unit < units.last; unit++) {
        const nk_position at = nk_locate(&l->loops, unit);
        NK_ROLLED for (ptrdiff_t next = at.begin; next < at.end; next += NK_BYTES) {
            const ptrdiff_t start = length % NK_BYTES ? NK_MIN(next, length - count) : next;
            nk_ints values[4];
            NK_UNROLL for (int part = 0; part < 4; part++) {
                const int lanes = NK_MIN(count - part * NK_LANES, NK_LANES);
                const ptrdiff_t from = at.offset[1] + (start + part * NK_LANES) * stride[1];
                values[part] = lanes > 0 ? nk_quantize_lanes(l, nk_load(l->in_type, in, from, stride[1], lanes)) : values[0];
            }
            nk_store_clipped(&every_byte, out + at.offset[0] + start * stride[0], stride[0], count, values);
        }
    }
}

#endif
