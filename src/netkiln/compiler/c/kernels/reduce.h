/* Reductions: out = after(factor * combination of before(in)). Operands: output, input. */
#ifndef NK_REDUCE_H
#define NK_REDUCE_H

#include "elementwise.h"

/* Sums are taken in parts of this many, so that rounding errors stay small on large images. */
#define NK_PARTIAL 256

typedef struct {
    NK_WALK; /* over the axes that are kept */
    nk_operation operation; /* NK_ADD, NK_MUL, NK_MAXIMUM or NK_MINIMUM */
    nk_function before, after;
    float initial, factor;
    nk_loops reduced; /* walks the input */
    int along;        /* lanes lie along the reduced run, and the kept run has one element */
} nk_reduce_layer;

NK_INLINE nk_vec nk_combine(const nk_reduce_layer *l, nk_vec a, nk_vec b) { return nk_operate(l->operation, a, b, b); }

/* Reduces the first `length` elements of every reduced run, `step` at a time. */
NK_INLINE nk_vec nk_reduce_runs(const nk_reduce_layer *l, const char *in, ptrdiff_t start, ptrdiff_t length, int step,
                                ptrdiff_t lane_stride, int lanes) {
    nk_vec total = nk_splat(l->initial);
    NK_EACH_UNIT(row, &l->reduced, {0, l->reduced.rows}) {
        const ptrdiff_t offset = start + row.offset[0];
        for (ptrdiff_t first = 0; first < length; first += NK_PARTIAL * step) {
            nk_vec part = nk_splat(l->initial);
            const ptrdiff_t end = NK_MIN(first + NK_PARTIAL * step, length);
            NK_ROLLED for (ptrdiff_t i = first; i < end; i += step) {
                const nk_vec v = nk_load(l->in_type, in, offset + i * l->reduced.run.stride[0], lane_stride, lanes);
                part = nk_combine(l, part, nk_apply(&l->before, v));
            }
            total = nk_combine(l, total, part);
        }
    }
    return total;
}

NK_INLINE nk_vec nk_reduce_along(const nk_reduce_layer *l, const char *in, ptrdiff_t start) {
    const ptrdiff_t stride = l->reduced.run.stride[0], size = l->reduced.run.size, whole = size - size % NK_LANES;
    nk_vec total = nk_reduce_runs(l, in, start, whole, NK_LANES, stride, NK_LANES), halves[2];
    NK_UNROLL for (int round = 0; round < (NK_LANES > 1) + (NK_LANES > 2) + (NK_LANES > 4) + (NK_LANES > 8); round++) {
        nk_zip(total, total, halves);
        total = nk_combine(l, halves[0], halves[1]);
    }
    return nk_combine(l, total, nk_reduce_runs(l, in, start + whole * stride, size - whole, 1, 0, 1));
}

NK_INLINE void nk_reduce(const nk_reduce_layer *l, const nk_task *task) {
    char *const out = task->operand[0];
    const char *const in = task->operand[1];
    const ptrdiff_t *const stride = l->loops.run.stride;
    const int lanes = nk_width(l->loops.run.size);
    NK_EACH_PIECE(at, &l->loops, task) {
        NK_ROLLED for (ptrdiff_t next = at.begin; next < at.end; next += NK_LANES) {
            const ptrdiff_t i = nk_start(next, l->loops.run.size), start = at.offset[1] + i * stride[1];
            const nk_vec total = l->along ? nk_reduce_along(l, in, start)
                                          : nk_reduce_runs(l, in, start, l->reduced.run.size, 1, stride[1], lanes);
            const nk_vec result = nk_apply(&l->after, nk_mul(total, nk_splat(l->factor)));
            nk_store(l->out_type, out, at.offset[0] + i * stride[0], stride[0], lanes, result);
        }
    }
}

#endif
