/* Attention on bytes, for one head, as model/integer.py defines it. Operands: those of attention.h up to the values,
 * then a row of floats with a factor for each column of the queries, followed by a scale for each of the values.
 *
 * As in attention.h, each lane holds one query. Both products multiply pairs of shorts, each in a float's place.
 * Scratch holds a block's queries, sums and scores, then all keys and values less their zero points, and a vector more.
 * A tile has no more rows than there are keys.
 */
#ifndef NK_INTEGER_ATTENTION_H
#define NK_INTEGER_ATTENTION_H

#include "attention.h"
#include "integer.h"

typedef struct {
    nk_attention_layer shapes; /* its chunk is the keys whose weighted values are summed in integers; an even number */
    int query_zero, key_zero, value_zero;
    int shift;    /* the bits of a score's fraction */
    int adjacent; /* whether the two shorts of a lane lie together, or in the halves of the vector */
} nk_integer_attention_layer;

NK_INLINE nk_ints nk_join_shorts(nk_ints low, nk_ints high) {
    return (nk_ints)(((nk_words)low & 0xffffu) | (nk_words)high << 16);
}

/* Stores the low halves of each lane of two vectors, as the weights of nk_dot_pair. */
NK_INLINE void nk_store_pairs(const nk_integer_attention_layer *l, char *to, nk_ints first, nk_ints second) {
    int32_t lanes[2 * NK_LANES];
    int16_t halves[2 * NK_LANES];
    if (l->adjacent) {
        nk_store_ints(to, nk_join_shorts(first, second));
        return;
    }
    nk_store_ints(lanes, first);
    nk_store_ints(lanes + NK_LANES, second);
    for (int i = 0; i < 2 * NK_LANES; i++) halves[i] = (int16_t)lanes[i];
    memcpy(to, halves, sizeof halves);
}

NK_INLINE int nk_key_length(const nk_attention_layer *a) { return a->depth + a->depth % 2; }
NK_INLINE int nk_value_length(const nk_attention_layer *a) {
    return NK_CEIL_DIV(a->value_depth, a->tile.rows) * a->tile.rows;
}

/* As shorts: [key][column]. */
NK_INLINE void nk_stage_keys(const nk_integer_attention_layer *l, char *to, const uint8_t *from) {
    const nk_attention_layer *a = &l->shapes;
    const int count = a->key.column == 1 ? NK_MIN(a->depth, NK_BYTES / 2) : 1;
    NK_ROLLED for (ptrdiff_t key = 0; key < a->keys; key++, to += 2 * nk_key_length(a)) {
        NK_ROLLED for (ptrdiff_t next = 0; next < a->depth; next += count) {
            const ptrdiff_t d = NK_MIN(next, a->depth - count);
            const nk_shorts x = nk_widen_to_shorts(from + key * a->key.row + d * a->key.column, count, l->key_zero);
            memcpy(to + 2 * d, &x, 2 * (size_t)count);
        }
        if (a->depth % 2) memset(to + 2 * a->depth, 0, 2);
    }
}

/* As shorts: [pair of keys][column][key]. An odd key out stands twice, and has no weight the second time. */
NK_INLINE void nk_stage_values(const nk_integer_attention_layer *l, char *to, const uint8_t *from) {
    const nk_attention_layer *a = &l->shapes;
    const int lanes = nk_width(a->value_depth);
    NK_ROLLED for (ptrdiff_t key = 0; key < a->keys; key += 2, to += 4 * nk_value_length(a)) {
        const ptrdiff_t apart = key + 1 < a->keys ? a->value.row : 0;
        NK_ROLLED for (ptrdiff_t next = 0; next < a->value_depth; next += NK_LANES) {
            const ptrdiff_t d = nk_start(next, a->value_depth), at = key * a->value.row + d * a->value.column;
            const nk_ints first = nk_load_lanes(NK_UINT8, from, at, a->value.column, lanes);
            const nk_ints second = nk_load_lanes(NK_UINT8, from, at + apart, a->value.column, lanes);
            const nk_ints pairs = nk_join_shorts(first - l->value_zero, second - l->value_zero);
            memcpy(to + 4 * d, &pairs, 4 * (size_t)lanes);
        }
        memset(to + 4 * a->value_depth, 0, 4 * (size_t)(nk_value_length(a) - a->value_depth));
    }
}

/* Scales a block's queries, and turns them into pairs where they are. */
NK_INLINE void nk_pair_queries(const nk_integer_attention_layer *l, float *queries, const float *factors) {
    const nk_attention_layer *a = &l->shapes;
    const int width = a->tile.vectors * NK_LANES;
    NK_ROLLED for (ptrdiff_t d = 0; d < a->depth; d += 2) {
        NK_ROLLED for (int lane = 0; lane < width; lane += NK_LANES) {
            nk_ints two[2];
            NK_UNROLL for (int i = 0; i < 2; i++) {
                const ptrdiff_t row = NK_MIN(d + i, a->depth - 1);
                const nk_vec x = nk_sub(nk_load_floats(queries + row * width + lane), nk_splat((float)l->query_zero));
                /* Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits. */
                const nk_vec biased = nk_add(nk_mul(x, nk_splat(factors[row])), nk_splat(0x1.8p23f));
                two[i] = nk_load_ints(&biased);
            }
            nk_store_pairs(l, (char *)(queries + d / 2 * width + lane), two[0], two[1]);
        }
    }
}

/* The product of a tile's rows of `left`, which are `row` shorts apart, with `steps` rows of pairs. */
NK_INLINE void nk_multiply_pairs(nk_tile tile, nk_ints sums[][NK_MAX_VECTORS], const char *left, ptrdiff_t row,
                                 ptrdiff_t step, const char *pairs, int steps) {
    ptrdiff_t apart[NK_MAX_ROWS];
    NK_UNROLL for (int r = 0; r < tile.rows; r++) apart[r] = r * row;
    NK_EACH_SUM(tile.rows, tile.vectors) sums[r][v] = nk_splat_int(0);
    NK_ROLLED for (; steps > 0; steps--, left += 2 * step) {
        NK_HOLD(left);
        pairs = nk_integer_accumulate(sums, tile.rows, tile.vectors, left, apart, NK_INT16, pairs);
    }
}

NK_INLINE nk_ints nk_larger(nk_ints a, nk_ints b) { return nk_choose(nk_less(a, b), b, a); }

/* Two to the power of minus `gap`, in 15 bits. */
NK_INLINE nk_ints nk_integer_weight(const nk_integer_attention_layer *l, nk_ints gap) {
    const nk_ints most = nk_splat_int(16 << l->shift), within = nk_choose(nk_less(most, gap), most, gap);
    const nk_ints fraction = (within >> NK_MAX(l->shift - 10, 0) << NK_MAX(10 - l->shift, 0)) & 1023;
    return ((fraction * 173 - 698700) * fraction + 1071884000) >> 15 >> (within >> l->shift);
}

/* Turns a block's scores into pairs of weights, where they are. */
NK_INLINE void nk_weigh_scores(const nk_integer_attention_layer *l, char *scores, const nk_ints largest[],
                               nk_vec totals[]) {
    const nk_attention_layer *a = &l->shapes;
    const ptrdiff_t row = a->tile.vectors * NK_BYTES;
    nk_ints sums[NK_MAX_VECTORS];
    NK_UNROLL for (int v = 0; v < a->tile.vectors; v++) sums[v] = nk_splat_int(0);
    NK_ROLLED for (ptrdiff_t key = 0; key < a->keys; key += 2) {
        NK_UNROLL for (int v = 0; v < a->tile.vectors; v++) {
            const char *const from = scores + key * row + v * NK_BYTES;
            const nk_ints first = nk_integer_weight(l, largest[v] - nk_load_ints(from));
            nk_ints second = nk_splat_int(0);
            if (a->keys % 2 == 0 || key + 1 < a->keys)
                second = nk_integer_weight(l, largest[v] - nk_load_ints(from + row));
            sums[v] += first + second;
            nk_store_pairs(l, scores + key / 2 * row + v * NK_BYTES, first, second);
        }
    }
    NK_UNROLL for (int v = 0; v < a->tile.vectors; v++) totals[v] = nk_to_floats(sums[v]);
}

NK_INLINE void nk_integer_attention(const nk_integer_attention_layer *l, const nk_task *shared) {
    const nk_task task = *shared; /* which a store cannot change */
    const nk_attention_layer *a = &l->shapes;
    const int rows = a->tile.rows, vectors = a->tile.vectors, width = vectors * NK_LANES;
    const int length = nk_key_length(a), columns = nk_value_length(a);
    const float *const factors = (const float *)(const void *)task.operand[4], *const scales = factors + a->depth;
    float *const queries = (float *)(void *)task.scratch, *const results = queries + a->depth * width;
    char *const scores = (char *)(results + columns * width), *const keys = scores + 4 * a->keys * width;
    char *const values = keys + 2 * a->keys * length;
    const nk_range blocks = nk_share(&task, NK_CEIL_DIV(a->queries, width), 0);
    if (blocks.first == blocks.last) return;
    nk_stage_keys(l, keys, (const uint8_t *)task.operand[2]);
    nk_stage_values(l, values, (const uint8_t *)task.operand[3]);
    for (int block = blocks.first; block < blocks.last; block++) {
        nk_ints sums[NK_MAX_ROWS][NK_MAX_VECTORS], largest[NK_MAX_VECTORS];
        nk_vec totals[NK_MAX_VECTORS];
        nk_load_queries(a, queries, task.operand[1], block);
        nk_pair_queries(l, queries, factors);
        NK_UNROLL for (int v = 0; v < vectors; v++) largest[v] = nk_splat_int(INT32_MIN);
        NK_ROLLED for (ptrdiff_t next = 0; next < a->keys; next += rows) {
            const ptrdiff_t key = NK_MIN(next, a->keys - rows);
            nk_multiply_pairs(a->tile, sums, keys + 2 * key * length, length, 2, (const char *)queries, length / 2);
            NK_EACH_SUM(rows, vectors) {
                nk_store_ints(scores + ((key + r) * vectors + v) * NK_BYTES, sums[r][v]);
                largest[v] = nk_larger(largest[v], sums[r][v]);
            }
        }
        nk_weigh_scores(l, scores, largest, totals);
        NK_ROLLED for (ptrdiff_t key = 0; key < a->keys; key += a->chunk) {
            const int steps = (int)NK_CEIL_DIV(NK_MIN(a->chunk, a->keys - key), 2);
            NK_ROLLED for (ptrdiff_t d = 0; d < a->value_depth; d += rows) {
                const char *const left = values + 2 * key * columns + 4 * d;
                nk_multiply_pairs(a->tile, sums, left, 2, 2 * columns, scores + 2 * key * width, steps);
                NK_EACH_SUM(rows, vectors) {
                    float *const to = results + ((d + r) * vectors + v) * NK_LANES;
                    const nk_vec scale = nk_splat(scales[NK_MIN(d + r, a->value_depth - 1)]);
                    const nk_vec part = nk_mul(nk_to_floats(sums[r][v]), scale);
                    nk_store_floats(to, key ? nk_add(nk_load_floats(to), part) : part);
                }
            }
        }
        nk_store_results(a, task.operand[0], results, totals, block);
    }
}

#endif
