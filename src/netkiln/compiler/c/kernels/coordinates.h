/* Turns computed indices into a place in a tensor. */
#ifndef NK_COORDINATES_H
#define NK_COORDINATES_H

#include "loops.h"
#include "scalar.h"

#define NK_COORDINATES 8

/* `count` indices, `step` apart, name a position along each of these axes, none of which is empty. */
typedef struct {
    nk_type type;
    int count;
    ptrdiff_t step;
    int sizes[NK_COORDINATES];
    ptrdiff_t strides[NK_COORDINATES];
} nk_coordinates;

typedef struct {
    ptrdiff_t offset;
    int inside;
} nk_element;

/* A negative index counts from the end. One that is out of range stands for the nearer end, and is not `inside`. */
NK_INLINE nk_element nk_element_at(const nk_coordinates *c, const void *indices, ptrdiff_t first) {
    nk_element found = {0, 1};
    NK_UNROLL for (int axis = 0; axis < c->count; axis++) {
        const int64_t given = nk_read_integer(c->type, indices, first + axis * c->step);
        const int64_t index = given < 0 ? given + c->sizes[axis] : given;
        const int64_t nearest = NK_MAX(0, NK_MIN(index, c->sizes[axis] - 1));
        found.offset += (ptrdiff_t)nearest * c->strides[axis];
        found.inside &= nearest == index;
    }
    return found;
}

#endif
