/* What follows a convolution while its sums are still in registers:
 * bias, activation, scale and shift per channel, residual, activation, store. Each part is optional.
 *
 * Every convolution takes the operands: output, input, weights, channel table, residual.
 */
#ifndef NK_EPILOGUE_H
#define NK_EPILOGUE_H

#include "functions.h"

typedef struct {
    nk_function first, last;
    /* Where rows of the channel table start. The bias is at 0, so 0 marks a row that is absent. */
    int first_slopes, scales, shifts, last_slopes;
    nk_image residual; /* absent if it has no channels */
} nk_epilogue;

/* The task's operands as values, which a store cannot change and the compiler need not load again. */
typedef struct {
    char *out;
    const char *in, *weights;
    const float *table;
    const char *residual;
} nk_conv_operands;

NK_INLINE nk_conv_operands nk_conv_operands_of(const nk_task *task) {
    const nk_conv_operands operands = {
        task->operand[0], task->operand[1], task->operand[2], (const float *)(void *)task->operand[3], task->operand[4]};
    return operands;
}

NK_INLINE nk_vec nk_activate(const nk_function *f, const float *slopes, nk_vec v) {
    return NK_IS(NK_PRELU) ? nk_prelu(v, nk_load_floats(slopes)) : nk_apply(f, v);
}

/* The operands, moved so that channel `c` of the pixel at (y, x) is their first. */
NK_INLINE nk_conv_operands nk_operands_at(const nk_epilogue *e, const nk_image *out, nk_conv_operands o, ptrdiff_t y, ptrdiff_t x, ptrdiff_t c) {
    const nk_image *other = &e->residual;
    o.out += (y * out->row + x * out->pixel + c) * nk_size(out->type);
    o.table += c;
    NK_HOLD(o.out);
    NK_HOLD(o.table);
    if (other->c) {
        o.residual += (y * other->row + x * other->pixel + c) * nk_size(other->type);
        NK_HOLD(o.residual);
    }
    return o;
}

/* The bias is added last: a sum that started from a large one would round at its size in every step. */
NK_INLINE nk_vec nk_bias(nk_conv_operands o, ptrdiff_t c) { return nk_load_floats(o.table + c); }

/* Finishes `count` channels from `c` of the pixel at (y, x), whose sums have their bias. */
NK_INLINE void nk_finish(const nk_epilogue *e, const nk_image *out, nk_conv_operands o, ptrdiff_t y, ptrdiff_t x,
                         ptrdiff_t c, int count, nk_vec v) {
    const nk_image *other = &e->residual;
    v = nk_activate(&e->first, o.table + e->first_slopes + c, v);
    if (e->scales) v = nk_fma(v, nk_load_floats(o.table + e->scales + c), nk_load_floats(o.table + e->shifts + c));
    if (other->c) v = nk_add(v, nk_load(other->type, o.residual, y * other->row + x * other->pixel + c, 1, count));
    v = nk_activate(&e->last, o.table + e->last_slopes + c, v);
    nk_store(out->type, o.out, y * out->row + x * out->pixel + c, 1, count, v);
}

#endif
