/* Copies between any strides and types: transposition, broadcasting, filling, casts and gathering.
 * Operands: output, input, and for a gather the input's offset for each position along the gathered axis, which
 * the third walker counts.
 */
#ifndef NK_COPY_H
#define NK_COPY_H

#include "loops.h"
#include "scalar.h"

typedef struct {
    NK_WALK;
    int gathers;
    int zero; /* taken from integers that change their type */
} nk_copy_layer;

NK_INLINE void nk_copy(const nk_copy_layer *l, const nk_task *task) {
    char *const out = task->operand[0];
    const char *const in = task->operand[1];
    const int32_t *const offsets = (const int32_t *)(void *)task->operand[2];
    const ptrdiff_t size = nk_size(l->in_type), *const stride = l->loops.run.stride;
    const int same = l->in_type == l->out_type, integers = l->in_type >= NK_UINT8 && l->out_type >= NK_UINT8;
    NK_EACH_PIECE(at, &l->loops, task) {
        if (same && stride[0] == 1 && stride[1] == 1 && stride[2] == 0) {
            const ptrdiff_t from = at.offset[1] + at.begin + (l->gathers ? offsets[at.offset[2]] : 0);
            memcpy(out + (at.offset[0] + at.begin) * size, in + from * size, (size_t)((at.end - at.begin) * size));
            continue;
        }
        NK_UNROLL_TWICE for (ptrdiff_t i = at.begin; i < at.end; i++) {
            const ptrdiff_t to = at.offset[0] + i * stride[0];
            const ptrdiff_t from = at.offset[1] + i * stride[1]
                + (l->gathers ? offsets[at.offset[2] + i * stride[2]] : 0);
            if (same) memcpy(out + to * size, in + from * size, (size_t)size);
            else if (integers) nk_write_integer(l->out_type, out, to, nk_read_integer(l->in_type, in, from) - l->zero);
            else nk_write(l->out_type, out, to, nk_read(l->in_type, in, from));
        }
    }
}

#endif
