/* Walks several tensors of one shape together, whatever their strides: outer loops around one inner run. */
#ifndef NK_LOOPS_H
#define NK_LOOPS_H

#include "base.h"

#define NK_MAX_LOOPS 7
#define NK_WALKERS NK_OPERANDS

typedef struct {
    int size;
    ptrdiff_t stride[NK_WALKERS];
} nk_loop;

typedef struct {
    nk_loop run;
    /* The run is cut into this many pieces of `piece` elements; the last takes what remains too. */
    int pieces, piece;
    int rows; /* the product of the outer loops' sizes */
    int count;
    int per_row; /* in a chain, whose rows are the outermost loop: units per row */
    nk_loop outer[NK_MAX_LOOPS]; /* innermost first */
} nk_loops;

/* The fields that such a kernel's layer starts with. The first walker is the output, and the second the input. */
#define NK_WALK nk_type out_type, in_type; nk_loops loops

typedef enum {
    NK_FIRST, NK_ADD, NK_SUB, NK_MUL, NK_DIV, NK_MAXIMUM, NK_MINIMUM, NK_SLOPE, NK_POW, NK_LESS, NK_LESS_OR_EQUAL,
    NK_EQUAL, NK_MOD, NK_FMOD, NK_MULTIPLY_ADD, NK_DEQUANTIZE, NK_WHERE
} nk_operation;

/* Where one row of one piece starts in each tensor, and the part of the run that the piece covers. */
typedef struct {
    ptrdiff_t offset[NK_WALKERS], begin, end;
    nk_range units; /* this one, and those still to come */
} nk_position;

/* Pieces are outermost, so that a transposition works on a strip that stays in cache. */
NK_INLINE nk_position nk_locate(const nk_loops *loops, nk_range units) {
    nk_position at = {{0}, 0, loops->run.size, units};
    unsigned rest = (unsigned)units.first;
    NK_UNROLL for (int index = 0; index < loops->count; index++) {
        const nk_loop *loop = &loops->outer[index];
        const int outermost = index == loops->count - 1 && loops->pieces == 1;
        const ptrdiff_t step = outermost ? rest : rest % (unsigned)loop->size;
        rest /= (unsigned)loop->size;
        NK_UNROLL for (int walker = 0; walker < NK_WALKERS; walker++) at.offset[walker] += step * loop->stride[walker];
    }
    if (loops->pieces > 1) {
        at.begin = (ptrdiff_t)rest * loops->piece;
        if (rest + 1 < (unsigned)loops->pieces) at.end = at.begin + loops->piece;
    }
    return at;
}

/* Loops over the pieces of these units, or of a task's share of all. */
#define NK_EACH_UNIT(at, loops, ...) \
    for (nk_position at = {.units = __VA_ARGS__}; \
         at.units.first < at.units.last && (at = nk_locate(loops, at.units), 1); at.units.first++)
#define NK_EACH_PIECE(at, loops, task) \
    NK_EACH_UNIT(at, loops, nk_share(task, (loops)->pieces * (loops)->rows, (loops)->per_row))

#endif
