/* Any function of a byte, from a table of 256 entries of one or two bytes. Operands: output, input, tables. The third
 * walker moves between the channels' tables. The input may be the output's memory if the run is whole vectors.
 *
 * Tables that are clipped straight lines, as batch norm gives, come as slopes and offsets in place of entries:
 * (x * slope + offset) >> 16. Each row repeats to `period` values, a divisor of the run, and has at least 16.
 */
#ifndef NK_LOOKUP_H
#define NK_LOOKUP_H

#include "loops.h"
#include "rescale.h"

typedef struct {
    NK_WALK;
    int period; /* 0 for tables of entries */
    nk_rescaling rescaling;
} nk_lookup_layer;

NK_INLINE void nk_apply_lines(const nk_lookup_layer *l, uint8_t *out, const uint8_t *in, const int32_t *lines,
                              nk_position at) {
    const int count = NK_MIN(l->period, NK_BYTES);
    ptrdiff_t phase = at.begin % l->period;
    NK_ROLLED for (ptrdiff_t i = at.begin; i < at.end; i += count) {
        nk_ints values[4];
        NK_UNROLL for (int part = 0; part < 4; part++) {
            const int first = part * NK_LANES < count ? part * NK_LANES : 0;
            const nk_ints x = nk_widen(in + i + first, nk_width(count)), slopes = nk_load_ints(lines + phase + first);
            values[part] = (x * slopes + nk_load_ints(lines + NK_MAX(l->period, 16) + phase + first)) >> 16;
        }
        nk_store_clipped(&l->rescaling, out + i, 1, count, values);
        phase = phase + count < l->period ? phase + count : 0;
    }
}

NK_INLINE void nk_lookup(const nk_lookup_layer *l, const nk_task *task) {
    uint8_t *const out = (uint8_t *)task->operand[0];
    const uint8_t *const in = (const uint8_t *)task->operand[1], *const tables = (const uint8_t *)task->operand[2];
    const ptrdiff_t *const stride = l->loops.run.stride, length = l->loops.run.size, size = nk_size(l->out_type);
    const int count = (int)NK_MIN(length, NK_BYTES);
    NK_EACH_PIECE(at, &l->loops, task) {
        if (l->period) {
            nk_apply_lines(l, out + at.offset[0], in + at.offset[1], (const int32_t *)(const void *)tables, at);
            continue;
        }
        if (size == 1 && stride[0] == 1 && stride[1] == 1 && stride[2] == 0) {
            NK_ROLLED for (ptrdiff_t next = at.begin; next < at.end; next += NK_BYTES) {
                const ptrdiff_t i = length % NK_BYTES ? NK_MIN(next, length - count) : next;
                const nk_bytes found = nk_look_up(tables + at.offset[2], nk_load_bytes(in + at.offset[1] + i, count));
                nk_store_bytes(out + at.offset[0] + i, found, 0, count);
            }
            continue;
        }
        NK_UNROLL_TWICE for (ptrdiff_t i = at.begin; i < at.end; i++) {
            const ptrdiff_t entry = at.offset[2] + i * stride[2] + in[at.offset[1] + i * stride[1]];
            memcpy(out + (at.offset[0] + i * stride[0]) * size, tables + entry * size, (size_t)size);
        }
    }
}

#endif
