/* Reads elements of any type at computed indices. Operands: output, data, indices. The second walker moves along the
 * axes of the data that no index chooses. An index that is out of range reads the nearer end of its axis.
 */
#ifndef NK_GATHER_H
#define NK_GATHER_H

#include "coordinates.h"

typedef struct {
    NK_WALK;
    nk_coordinates coordinates;
} nk_gather_layer;

NK_INLINE void nk_gather(const nk_gather_layer *l, const nk_task *task) {
    char *const out = task->operand[0];
    const char *const data = task->operand[1], *const indices = task->operand[2];
    const ptrdiff_t size = nk_size(l->in_type), *const stride = l->loops.run.stride;
    NK_EACH_PIECE(at, &l->loops, task) {
        const ptrdiff_t shared = nk_element_at(&l->coordinates, indices, at.offset[2]).offset;
        if (stride[0] == 1 && stride[1] == 1 && stride[2] == 0) {
            const char *const from = data + (at.offset[1] + shared + at.begin) * size;
            memcpy(out + (at.offset[0] + at.begin) * size, from, (size_t)((at.end - at.begin) * size));
            continue;
        }
        for (ptrdiff_t i = at.begin; i < at.end; i++) {
            const ptrdiff_t chosen = stride[2] == 0 ? shared
                : nk_element_at(&l->coordinates, indices, at.offset[2] + i * stride[2]).offset;
            const char *const from = data + (at.offset[1] + i * stride[1] + chosen) * size;
            memcpy(out + (at.offset[0] + i * stride[0]) * size, from, (size_t)size);
        }
    }
}

#endif
