/* Walks several tensors of one shape together, whatever their strides: outer loops around one inner run. */
#ifndef NK_LOOPS_H
#define NK_LOOPS_H

#include "base.h"

#define NK_MAX_LOOPS 7
#define NK_WALKERS 4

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

/* Where one row of one piece starts in each tensor, and the part of the run that the piece covers. */
typedef struct {
    ptrdiff_t offset[NK_WALKERS], begin, end;
} nk_position;

NK_INLINE nk_range nk_units(const nk_loops *loops, const nk_task *task) {
    return nk_share(task, loops->pieces * loops->rows, loops->per_row);
}

/* Pieces are outermost, so that a transposition works on a strip that stays in cache. */
NK_INLINE nk_position nk_locate(const nk_loops *loops, int unit) {
    nk_position at = {{0, 0, 0, 0}, 0, loops->run.size};
    unsigned rest = (unsigned)unit;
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

#endif
