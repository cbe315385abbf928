/* The index of the largest or smallest element along one axis. Operands: output, input. */
#ifndef NK_ARGMAX_H
#define NK_ARGMAX_H

#include "loops.h"
#include "scalar.h"

typedef struct {
    NK_WALK;
    int smallest, last_wins;
    int size;         /* of the axis */
    ptrdiff_t stride; /* along it */
} nk_argmax_layer;

NK_INLINE int nk_beats(const nk_argmax_layer *l, const char *in, ptrdiff_t index, ptrdiff_t best) {
    const ptrdiff_t low = l->smallest ? index : best, high = l->smallest ? best : index;
    if (l->in_type >= NK_UINT8) {
        const int64_t a = nk_read_integer(l->in_type, in, low), b = nk_read_integer(l->in_type, in, high);
        return l->last_wins ? a <= b : a < b;
    }
    const float a = nk_read(l->in_type, in, low), b = nk_read(l->in_type, in, high);
    return l->last_wins ? a <= b : a < b;
}

NK_INLINE void nk_argmax(const nk_argmax_layer *l, const nk_task *task) {
    char *const out = task->operand[0];
    const char *const in = task->operand[1];
    NK_EACH_PIECE(at, &l->loops, task) {
        for (ptrdiff_t i = at.begin; i < at.end; i++) {
            const ptrdiff_t start = at.offset[1] + i * l->loops.run.stride[1];
            ptrdiff_t best = 0;
            for (ptrdiff_t k = 1; k < l->size; k++)
                if (nk_beats(l, in, start + k * l->stride, start + best * l->stride)) best = k;
            nk_write_integer(l->out_type, out, at.offset[0] + i * l->loops.run.stride[0], best);
        }
    }
}

#endif
