/* Writes updates into a tensor at computed indices, or combines them with what is there. Operands: the tensor, updates,
 * indices. The first walker moves along the axes of the tensor that no index chooses. An update whose index is out of
 * range is left out.
 *
 * One worker takes the updates in order, so several may meet in one element, and they may lie in the tensor itself.
 * With no coordinates and no indices, that makes reductions and running sums.
 */
#ifndef NK_SCATTER_H
#define NK_SCATTER_H

#include "coordinates.h"
#include "exact.h"

typedef struct {
    NK_WALK;
    nk_coordinates coordinates;
    nk_operation operation; /* NK_FIRST, which overwrites, or NK_ADD, NK_MUL, NK_MAXIMUM or NK_MINIMUM */
} nk_scatter_layer;

NK_INLINE void nk_update(const nk_scatter_layer *l, char *out, ptrdiff_t to, const char *updates, ptrdiff_t from) {
    if (l->in_type >= NK_UINT8) {
        const int64_t a = nk_read_integer(l->in_type, updates, from), b = nk_read_integer(l->out_type, out, to);
        nk_write_integer(l->out_type, out, to, nk_operate_exactly(l->operation, a, b, b));
        return;
    }
    const float a = nk_read(l->in_type, updates, from), b = nk_read(l->out_type, out, to);
    const int wins = l->operation == NK_FIRST || isnan(a) || (l->operation == NK_MAXIMUM ? a > b : a < b);
    nk_write(l->out_type, out, to, l->operation == NK_ADD ? a + b : l->operation == NK_MUL ? a * b : wins ? a : b);
}

NK_INLINE void nk_scatter(const nk_scatter_layer *l, const nk_task *task) {
    char *const out = task->operand[0];
    const char *const updates = task->operand[1], *const indices = task->operand[2];
    const ptrdiff_t *const stride = l->loops.run.stride;
    NK_EACH_UNIT(at, &l->loops, {0, task->worker == 0 ? l->loops.rows : 0}) {
        for (ptrdiff_t i = 0; i < l->loops.run.size; i++) {
            const nk_element chosen = nk_element_at(&l->coordinates, indices, at.offset[2] + i * stride[2]);
            const ptrdiff_t to = at.offset[0] + i * stride[0] + chosen.offset;
            if (chosen.inside) nk_update(l, out, to, updates, at.offset[1] + i * stride[1]);
        }
    }
}

#endif
