/* Broadcasting arithmetic in floats, followed by a function. Operands: output, then up to three inputs. An input may be
 * the output's own memory if the run is a whole number of vectors. */
#ifndef NK_ELEMENTWISE_H
#define NK_ELEMENTWISE_H

#include "functions.h"
#include "loops.h"

typedef struct {
    NK_WALK;
    nk_operation operation;
    nk_function function;
    nk_type second_type, third_type;
} nk_elementwise_layer;

NK_INLINE nk_vec nk_operate(nk_operation operation, nk_vec a, nk_vec b, nk_vec c) {
    switch (operation) {
    case NK_FIRST: return a;
    case NK_ADD: return nk_add(a, b);
    case NK_SUB: return nk_sub(a, b);
    case NK_MUL: return nk_mul(a, b);
    case NK_DIV: return nk_div(a, b);
    case NK_MAXIMUM: return nk_max(b, a);
    case NK_MINIMUM: return nk_min(b, a);
    case NK_SLOPE: return nk_prelu(a, b);
    case NK_LESS: return nk_if_less(a, b, nk_splat(1.0f), nk_splat(0.0f));
    case NK_MULTIPLY_ADD: return nk_fma(a, b, c);
    case NK_DEQUANTIZE: return nk_mul(nk_sub(a, b), c);
    case NK_WHERE: return nk_if_less(nk_splat(0.0f), a, b, c);
    default: {
        float x[NK_LANES], y[NK_LANES];
        nk_store_floats(x, a);
        nk_store_floats(y, b);
        for (int i = 0; i < NK_LANES; i++)
            x[i] = operation == NK_POW ? powf(x[i], y[i]) : operation == NK_FMOD ? fmodf(x[i], y[i])
                 : operation == NK_EQUAL ? x[i] == y[i] : x[i] <= y[i];
        return nk_load_floats(x);
    }
    }
}

NK_INLINE void nk_elementwise(const nk_elementwise_layer *l, const nk_task *task) {
    char *const out = task->operand[0];
    const char *const first = task->operand[1], *const second = task->operand[2], *const third = task->operand[3];
    const ptrdiff_t *const stride = l->loops.run.stride;
    const int lanes = nk_width(l->loops.run.size);
    NK_EACH_PIECE(at, &l->loops, task) {
        NK_ROLLED for (ptrdiff_t next = at.begin; next < at.end; next += NK_LANES) {
            const ptrdiff_t i = nk_start(next, l->loops.run.size);
            const nk_vec a = nk_load(l->in_type, first, at.offset[1] + i * stride[1], stride[1], lanes);
            const nk_vec b = l->operation == NK_FIRST ? a
                : nk_load(l->second_type, second, at.offset[2] + i * stride[2], stride[2], lanes);
            const nk_vec c = l->operation < NK_MULTIPLY_ADD ? a
                : nk_load(l->third_type, third, at.offset[3] + i * stride[3], stride[3], lanes);
            const nk_vec result = nk_apply(&l->function, nk_operate(l->operation, a, b, c));
            nk_store(l->out_type, out, at.offset[0] + i * stride[0], stride[0], lanes, result);
        }
    }
}

#endif
