/* The k largest or smallest elements along one axis, in order. Operands: values, input, indices. Scratch holds k
 * entries. Of equal elements the earlier comes first. NaN counts as larger than any number, and -0 as equal to 0.
 *
 * A heap holds the best so far, with the worst of them on top, so most elements cost one comparison.
 */
#ifndef NK_TOP_K_H
#define NK_TOP_K_H

#include "loops.h"
#include "scalar.h"

typedef struct {
    NK_WALK;
    int k, smallest;
    int size;             /* of the axis */
    ptrdiff_t strides[3]; /* along it, in each operand */
} nk_top_k_layer;

/* A better element has a larger key. Keys of up to 32 bits end in the inverted index, and so never tie. */
typedef struct {
    uint64_t key;
    int64_t index;
} nk_entry;

NK_INLINE nk_entry nk_entry_of(const nk_top_k_layer *l, const char *in, ptrdiff_t start, ptrdiff_t index) {
    const ptrdiff_t at = start + index * l->strides[1];
    uint64_t key;
    if (l->in_type >= NK_UINT8) {
        key = (uint64_t)nk_read_integer(l->in_type, in, at) << (l->in_type == NK_INT64 ? 0 : 32) ^ (uint64_t)1 << 63;
    } else {
        const uint32_t bits = nk_bits(nk_read(l->in_type, in, at)), size = bits & 0x7fffffffu, sign = 0 - (bits >> 31);
        key = (uint64_t)(size > 0x7f800000u ? 0xffffffffu : 0x80000000u + ((size ^ sign) - sign)) << 32;
    }
    if (l->in_type == NK_INT64) return (nk_entry){l->smallest ? ~key : key, index};
    return (nk_entry){l->smallest ? ~(key | (uint32_t)index) : key | ~(uint32_t)index, index};
}

NK_INLINE int nk_is_worse(const nk_top_k_layer *l, nk_entry a, nk_entry b) {
    return a.key < b.key || (l->in_type == NK_INT64 && a.key == b.key && a.index > b.index);
}

/* Puts an entry in the place of the one at `hole`, and lets it sink among the first `count`. */
NK_INLINE void nk_sink(const nk_top_k_layer *l, nk_entry *heap, ptrdiff_t count, ptrdiff_t hole, nk_entry entry) {
    for (ptrdiff_t child; (child = 2 * hole + 1) < count; hole = child) {
        if (child + 1 < count) child += nk_is_worse(l, heap[child + 1], heap[child]);
        if (!nk_is_worse(l, heap[child], entry)) break;
        heap[hole] = heap[child];
    }
    heap[hole] = entry;
}

NK_INLINE void nk_top_k(const nk_top_k_layer *l, const nk_task *task) {
    char *const values = task->operand[0];
    const char *const in = task->operand[1];
    int64_t *const indices = (int64_t *)(void *)task->operand[2];
    nk_entry *const heap = (nk_entry *)(void *)task->scratch;
    const ptrdiff_t size = nk_size(l->in_type);
    /* The run has one element. */
    NK_EACH_PIECE(at, &l->loops, task) {
        for (ptrdiff_t i = l->k - 1; i >= 0; i--) nk_sink(l, heap, l->k, i, nk_entry_of(l, in, at.offset[1], i));
        for (ptrdiff_t i = l->k; i < l->size; i++) {
            const nk_entry entry = nk_entry_of(l, in, at.offset[1], i);
            if (nk_is_worse(l, heap[0], entry)) nk_sink(l, heap, l->k, 0, entry);
        }
        for (ptrdiff_t rank = l->k - 1; rank >= 0; rank--) {
            const char *const from = in + (at.offset[1] + (ptrdiff_t)heap[0].index * l->strides[1]) * size;
            memcpy(values + (at.offset[0] + rank * l->strides[0]) * size, from, (size_t)size);
            indices[at.offset[2] + rank * l->strides[2]] = heap[0].index;
            nk_sink(l, heap, rank, 0, heap[rank]);
        }
    }
}

#endif
