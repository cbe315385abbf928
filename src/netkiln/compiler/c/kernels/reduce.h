/* Reductions: out = after(factor * combination of before(in)). Operands: output, input. */
#ifndef NK_REDUCE_H
#define NK_REDUCE_H

#include "elementwise.h"

/* Sums are taken in batches of this many, so that rounding errors stay small on large images. */
#define NK_BATCH 256

typedef struct {
    nk_operation operation; /* NK_ADD, NK_MUL, NK_MAXIMUM or NK_MINIMUM */
    nk_function before, after;
    float initial, factor;
    nk_type out_type, in_type;
    nk_loops kept;    /* walks the output and the input */
    nk_loops reduced; /* walks the input */
    int along;        /* lanes lie along the reduced run, and the kept run has one element */
} nk_reduce_layer;

NK_INLINE nk_vec nk_combine(const nk_reduce_layer *l, nk_vec a, nk_vec b) { return nk_operate(l->operation, a, b, b); }

/* Reduces the first `length` elements of every reduced run, `step` at a time. */
NK_INLINE nk_vec nk_reduce_runs(const nk_reduce_layer *l, const char *in, ptrdiff_t start, ptrdiff_t length, int step,
                                ptrdiff_t lane_stride, int lanes) {
    nk_vec total = nk_splat(l->initial);
    for (int row = 0; row < l->reduced.rows; row++) {
        const ptrdiff_t offset = start + nk_locate(&l->reduced, row).offset[0];
        for (ptrdiff_t batch = 0; batch < length; batch += NK_BATCH * step) {
            nk_vec part = nk_splat(l->initial);
            const ptrdiff_t end = NK_MIN(batch + NK_BATCH * step, length);
            NK_ROLLED for (ptrdiff_t i = batch; i < end; i += step) {
                const nk_vec v = nk_load(l->in_type, in, offset + i * l->reduced.run.stride[0], lane_stride, lanes);
                part = nk_combine(l, part, nk_apply(&l->before, v));
            }
            total = nk_combine(l, total, part);
        }
    }
    return total;
}

NK_INLINE nk_vec nk_reduce_along(const nk_reduce_layer *l, const char *in, ptrdiff_t start) {
    const ptrdiff_t stride = l->reduced.run.stride[0], rest = l->reduced.run.size % NK_LANES, whole = l->reduced.run.size - rest;
    float lanes[NK_LANES];
    nk_store_floats(lanes, nk_reduce_runs(l, in, start, whole, NK_LANES, stride, NK_LANES));
    nk_vec total = nk_reduce_runs(l, in, start + whole * stride, rest, 1, 0, 1);
    for (int lane = 0; lane < NK_LANES; lane++) total = nk_combine(l, total, nk_splat(lanes[lane]));
    return total;
}

NK_INLINE void nk_reduce(const nk_reduce_layer *l, const nk_task *task) {
    char *const out = task->operand[0];
    const char *const in = task->operand[1];
    const ptrdiff_t *const stride = l->kept.run.stride;
    const int lanes = nk_width(l->kept.run.size);
    const nk_range units = nk_units(&l->kept, task);

    for (int unit = units.first; unit < units.last; unit++) {
        const nk_position at = nk_locate(&l->kept, unit);
        NK_ROLLED for (ptrdiff_t next = at.begin; next < at.end; next += NK_LANES) {
            const ptrdiff_t i = nk_start(next, l->kept.run.size), start = at.offset[1] + i * stride[1];
            const nk_vec total = l->along ? nk_reduce_along(l, in, start) : nk_reduce_runs(l, in, start, l->reduced.run.size, 1, stride[1], lanes);
            const nk_vec result = nk_apply(&l->after, nk_mul(total, nk_splat(l->factor)));
            nk_store(l->out_type, out, at.offset[0] + i * stride[0], stride[0], lanes, result);
        }
    }
}

#endif
