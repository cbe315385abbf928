/* Broadcasting arithmetic on integers of any width, which never go through floats. Operands: output, then two or three
 * inputs. An input may be the output's own memory.
 *
 * No operand traps. Results wrap around, so the least integer over -1 is itself. A quotient or a remainder by 0 is 0.
 */
#ifndef NK_EXACT_H
#define NK_EXACT_H

#include "loops.h"
#include "scalar.h"

typedef struct {
    NK_WALK;
    nk_operation operation;
    nk_type second_type, third_type;
} nk_exact_layer;

/* A negative exponent gives the whole part of the reciprocal. */
NK_INLINE uint64_t nk_exact_power(int64_t base, int64_t exponent) {
    if (exponent < 0 && base != 1 && base != -1) return 0;
    uint64_t result = 1, square = (uint64_t)base;
    for (uint64_t rest = (uint64_t)exponent; rest; rest >>= 1, square *= square)
        if (rest & 1) result *= square;
    return result;
}

NK_INLINE int64_t nk_operate_exactly(nk_operation operation, int64_t a, int64_t b, int64_t c) {
    switch (operation) {
    case NK_ADD: return (int64_t)((uint64_t)a + (uint64_t)b);
    case NK_SUB: return (int64_t)((uint64_t)a - (uint64_t)b);
    case NK_MUL: return (int64_t)((uint64_t)a * (uint64_t)b);
    case NK_DIV: return b == 0 ? 0 : b == -1 ? (int64_t)(0 - (uint64_t)a) : a / b;
    case NK_MOD:
    case NK_FMOD: {
        const int64_t rest = b == 0 || b == -1 ? 0 : a % b;
        return operation == NK_MOD && rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
    }
    case NK_POW: return (int64_t)nk_exact_power(a, b);
    case NK_MAXIMUM: return NK_MAX(a, b);
    case NK_MINIMUM: return NK_MIN(a, b);
    case NK_SLOPE: return a < 0 ? (int64_t)((uint64_t)a * (uint64_t)b) : a;
    case NK_LESS: return a < b;
    case NK_LESS_OR_EQUAL: return a <= b;
    case NK_EQUAL: return a == b;
    case NK_WHERE: return a ? b : c;
    default: return a;
    }
}

NK_INLINE void nk_exact(const nk_exact_layer *l, const nk_task *task) {
    char *const out = task->operand[0];
    const char *const first = task->operand[1], *const second = task->operand[2], *const third = task->operand[3];
    const ptrdiff_t *const stride = l->loops.run.stride;
    NK_EACH_PIECE(at, &l->loops, task) {
        for (ptrdiff_t i = at.begin; i < at.end; i++) {
            const int64_t a = nk_read_integer(l->in_type, first, at.offset[1] + i * stride[1]);
            const int64_t b = nk_read_integer(l->second_type, second, at.offset[2] + i * stride[2]);
            const int64_t c = l->operation != NK_WHERE ? a
                : nk_read_integer(l->third_type, third, at.offset[3] + i * stride[3]);
            nk_write_integer(l->out_type, out, at.offset[0] + i * stride[0], nk_operate_exactly(l->operation, a, b, c));
        }
    }
}

#endif
