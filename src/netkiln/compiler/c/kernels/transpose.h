/* Copies floats whose adjacent axis differs between input and output, in squares that are transposed in registers.
 * Operands: output, input; for bytes, which are dequantized on the way, their zero points and scales follow.
 * The run is adjacent in the output, and `across` in the input. The third walker counts zero points and scales.
 */
#ifndef NK_TRANSPOSE_H
#define NK_TRANSPOSE_H

#include "access.h"
#include "loops.h"

typedef struct {
    NK_WALK;
    nk_loop across;
} nk_transpose_layer;

/* Zipping `count` vectors, a power of two, as often as it has bits leaves all their first lanes first, and so on. */
NK_INLINE void nk_interleave(nk_vec v[NK_LANES], int count) {
    NK_UNROLL for (int round = 0; round < (count > 1) + (count > 2) + (count > 4) + (count > 8); round++) {
        nk_vec zipped[NK_LANES + 1];
        NK_UNROLL for (int i = 0; i < count / 2; i++) nk_zip(v[i], v[i + count / 2], zipped + 2 * i);
        NK_UNROLL for (int i = 0; i < count; i++) v[i] = zipped[i];
    }
}

NK_INLINE void nk_transpose(const nk_transpose_layer *l, const nk_task *shared) {
    const nk_task task = *shared; /* which a store cannot change */
    const nk_loop *run = &l->loops.run, *across = &l->across;
    const int height = nk_width(run->size), width = nk_width(across->size);
    /* Short runs that follow each other in the output, as in a channel shuffle, are stored as whole vectors. */
    const int packed = across->stride[0] == height && NK_LANES % height == 0 && width == NK_LANES;
    const int count = packed ? height : NK_LANES, stored = packed ? height : width, lanes = packed ? NK_LANES : height;
    const ptrdiff_t apart = packed ? NK_LANES : across->stride[0], grid = across->stride[2];
    NK_EACH_PIECE(at, &l->loops, &task) {
        NK_ROLLED for (ptrdiff_t next_j = 0; next_j < across->size; next_j += NK_LANES) {
            const ptrdiff_t j = nk_start(next_j, across->size);
            NK_ROLLED for (ptrdiff_t next_i = at.begin; next_i < at.end; next_i += NK_LANES) {
                const ptrdiff_t i = nk_start(next_i, run->size), to = at.offset[0] + i + j * across->stride[0];
                nk_vec v[NK_LANES];
                NK_UNROLL for (int row = 0; row < count; row++) {
                    const ptrdiff_t index = i + NK_MIN(row, height - 1);
                    v[row] = nk_load(l->in_type, task.operand[1], at.offset[1] + index * run->stride[1] + j, 1, width);
                    if (l->in_type != NK_UINT8) continue;
                    const ptrdiff_t entry = at.offset[2] + index * run->stride[2] + j * grid;
                    v[row] = nk_mul(nk_sub(v[row], nk_load(NK_FLOAT32, task.operand[2], entry, grid, width)),
                                    nk_load(NK_FLOAT32, task.operand[3], entry, grid, width));
                }
                nk_interleave(v, count);
                NK_UNROLL for (int row = 0; row < stored; row++)
                    nk_store(l->out_type, task.operand[0], to + row * apart, 1, lanes, v[row]);
            }
        }
    }
}

#endif
