/* Attention for one head: out = softmax(scores of query and key) * value. Heads and windows are a batch.
 * Operands: output, queries, keys, values, each with a row for each position; then a bias and a mask, if it has them,
 * with a row for each query and a column for each key.
 *
 * A unit of work is a block of queries, one in each lane of `tile.vectors` vectors. So keys and values are read one
 * number at a time, where they are and whatever their strides, and the softmax never looks across lanes. Keys are
 * taken a chunk at a time, with a running maximum and total, so that only one chunk's scores are ever stored.
 *
 * Scratch holds, as floats: a block's queries, sums and scores, and a chunk of keys or values that are not float32.
 *
 * Keys of bfloat16 mean that all four operands of the products are rounded to that. The weights are rounded before they
 * are divided by their total. Where the target has such products, they read pairs, which each take a float's place.
 */
#ifndef NK_ATTENTION_H
#define NK_ATTENTION_H

#include "float.h"
#include "transpose.h"
#ifdef NK_BFLOAT16_H
#include "bfloat.h"
#endif

typedef struct {
    nk_type type;
    ptrdiff_t row, column;
} nk_matrix;

/* Which queries give zeros in place of NaN: those whose every key is masked, or also those with a NaN score. */
typedef enum { NK_NO_GUARD, NK_EMPTY_GUARD, NK_NAN_GUARD } nk_guard;

/* A score is scale * query . key; then cap * tanh of that, unless `cap` is 0; plus the bias. Where the mask equals
 * `masks_if` it becomes `fill`, before the bias is added or after. */
typedef struct {
    float scale, cap, fill;
    int masks_if, mask_first;
    nk_guard guard;
} nk_scores;

typedef struct {
    nk_matrix out, query, key, value, bias, mask;
    int has_bias, has_mask;
    int queries, keys, depth, value_depth;
    int chunk; /* keys at a time: all, or a multiple of tile.rows */
    nk_tile tile;
    nk_scores scores;
    nk_function capping;
} nk_attention_layer;

NK_INLINE int nk_rounds(const nk_attention_layer *l) { return l->key.type == NK_BFLOAT16; }

/* The values in one step of a product, and two rows of them as it reads them. With one to a step, that is the first. */
#ifdef NK_BFLOAT16_H
NK_INLINE int nk_per_step(const nk_attention_layer *l) { return 1 + nk_rounds(l); }
NK_INLINE nk_vec nk_as_step(nk_vec first, nk_vec second) { return nk_pair_bfloats(first, second); }
#else
NK_INLINE int nk_per_step(const nk_attention_layer *l) { return (void)l, 1; }
NK_INLINE nk_vec nk_as_step(nk_vec first, nk_vec second) { return (void)second, nk_rounded(first); }
#endif

/* Rounds `count` rows of a block's queries or weights, where they are. */
NK_INLINE void nk_round_rows(const nk_attention_layer *l, float *rows, int count) {
    const int width = l->tile.vectors * NK_LANES;
    NK_ROLLED for (ptrdiff_t row = 0, step = 0; row < count; row += nk_per_step(l), step++) {
        NK_UNROLL for (int v = 0; v < l->tile.vectors; v++) {
            const float *from = rows + row * width + v * NK_LANES;
            const nk_vec second = row + 1 < count ? nk_load_floats(from + width) : nk_splat(0.0f);
            nk_store_floats(rows + step * width + v * NK_LANES, nk_as_step(nk_load_floats(from), second));
        }
    }
}

/* The query in the first lane of a block's vector. Vectors that would pass the end are moved back. */
NK_INLINE ptrdiff_t nk_first_query(const nk_attention_layer *l, int block, int v) {
    return NK_MIN((block * l->tile.vectors + v) * NK_LANES, l->queries - nk_width(l->queries));
}

/* Stores a block's queries as [depth][lane]. They are scaled, unless that would change how they round. */
NK_INLINE void nk_load_queries(const nk_attention_layer *l, float *to, const char *from, int block) {
    const int height = nk_width(l->queries), count = nk_width(l->depth);
    const nk_vec scale = nk_splat(nk_rounds(l) ? 1.0f : l->scores.scale);
    NK_ROLLED for (int v = 0; v < l->tile.vectors; v++) {
        NK_ROLLED for (ptrdiff_t next = 0; next < l->depth; next += NK_LANES) {
            const ptrdiff_t d = nk_start(next, l->depth);
            const ptrdiff_t corner = nk_first_query(l, block, v) * l->query.row + d * l->query.column;
            nk_vec square[NK_LANES];
            NK_UNROLL for (int i = 0; i < NK_LANES; i++) {
                const ptrdiff_t at = corner + NK_MIN(i, height - 1) * l->query.row;
                square[i] = nk_mul(nk_load(l->query.type, from, at, l->query.column, count), scale);
            }
            nk_interleave(square, NK_LANES);
            NK_UNROLL for (int i = 0; i < count; i++)
                nk_store_floats(to + ((d + i) * l->tile.vectors + v) * NK_LANES, square[i]);
        }
    }
}

/* And back, from sums over totals. A vector that was moved back leaves the queries of the one before it alone. */
NK_INLINE void nk_store_results(const nk_attention_layer *l, char *to, const float *sums, const nk_vec totals[],
                                int block) {
    const int height = nk_width(l->queries), count = nk_width(l->value_depth);
    const nk_vec zero = nk_splat(0.0f), one = nk_splat(1.0f);
    NK_ROLLED for (int v = 0; v < l->tile.vectors; v++) {
        const ptrdiff_t first = nk_first_query(l, block, v), own = (block * l->tile.vectors + v) * NK_LANES - first;
        /* The largest score adds 1 to the total, so that is 0, NaN, or at least 1. */
        const nk_vec total = l->scores.guard == NK_EMPTY_GUARD ? nk_max(one, totals[v]) : totals[v];
        const nk_vec factor = nk_div(one, total);
        if (own >= height) continue;
        NK_ROLLED for (ptrdiff_t next = 0; next < l->value_depth; next += NK_LANES) {
            const ptrdiff_t d = nk_start(next, l->value_depth), corner = first * l->out.row + d * l->out.column;
            nk_vec square[NK_LANES];
            NK_UNROLL for (int i = 0; i < NK_LANES; i++) {
                const float *from = sums + ((d + NK_MIN(i, count - 1)) * l->tile.vectors + v) * NK_LANES;
                square[i] = nk_mul(nk_load_floats(from), factor);
                if (l->scores.guard == NK_NAN_GUARD) square[i] = nk_if_less(zero, total, square[i], zero);
            }
            nk_interleave(square, NK_LANES);
            NK_UNROLL for (int i = 0; i < height; i++)
                if (i >= own) nk_store(l->out.type, to, corner + i * l->out.row, l->out.column, count, square[i]);
        }
    }
}

/* Some rows of the keys or values as floats: where they are, or widened in scratch. */
typedef struct {
    const float *at;
    ptrdiff_t row, column;
} nk_floats;

NK_INLINE nk_floats nk_as_floats(const nk_attention_layer *l, const nk_matrix *m, const char *from, nk_range rows,
                                 int depth, float *scratch) {
    const int lanes = nk_width(depth);
    if (m->type == NK_FLOAT32 && !nk_rounds(l))
        return (nk_floats){(const float *)(const void *)from + rows.first * m->row, m->row, m->column};
    NK_ROLLED for (ptrdiff_t row = rows.first, step = 0; row < rows.last; row += nk_per_step(l), step++) {
        NK_ROLLED for (ptrdiff_t next = 0; next < depth; next += NK_LANES) {
            const ptrdiff_t d = nk_start(next, depth), at = row * m->row + d * m->column;
            const nk_vec x = nk_load(m->type, from, at, m->column, lanes);
            const nk_vec y = row + 1 < rows.last ? nk_load(m->type, from, at + m->row, m->column, lanes) : nk_splat(0);
            nk_store(NK_FLOAT32, scratch, step * depth + d, 1, lanes, nk_rounds(l) ? nk_as_step(x, y) : x);
        }
    }
    return (nk_floats){scratch, depth, 1};
}

/* The pairs of values are of two rows, and those of keys lie within one. */
NK_INLINE nk_floats nk_keys(const nk_attention_layer *l, const char *from, nk_range rows, float *scratch) {
#ifdef NK_BFLOAT16_H
    if (nk_rounds(l)) {
        const ptrdiff_t steps = NK_CEIL_DIV(l->depth, 2);
        NK_ROLLED for (ptrdiff_t row = rows.first; row < rows.last; row++) {
            char *const to = (char *)(scratch + (row - rows.first) * steps);
            nk_narrow_run(to, l->key.type, from + 2 * row * l->key.row, l->key.column, l->depth);
            memset(to + 2 * l->depth, 0, (size_t)(l->depth % 2 * 2));
        }
        return (nk_floats){scratch, steps, 1};
    }
#endif
    return nk_as_floats(l, &l->key, from, rows, l->depth, scratch);
}

/* out = out * kept + left * right, for a tile of `rows`. Without `kept`, it starts from zero. */
NK_INLINE void nk_block_tile(const nk_attention_layer *l, int rows, float *out, const nk_vec *kept, nk_floats left,
                             const float *right, int length) {
    const int vectors = l->tile.vectors, steps = NK_CEIL_DIV(length, nk_per_step(l));
    nk_vec sums[NK_MAX_ROWS][NK_MAX_VECTORS];
    ptrdiff_t apart[NK_MAX_ROWS];
    NK_UNROLL for (int r = 0; r < rows; r++) {
        apart[r] = r * left.row * nk_per_step(l);
        NK_UNROLL for (int v = 0; v < vectors; v++)
            sums[r][v] = kept ? nk_mul(nk_load_floats(out + (r * vectors + v) * NK_LANES), kept[v]) : nk_splat(0.0f);
    }
    const char *next = (const char *)right;
    NK_ROLLED for (ptrdiff_t step = 0; step < steps; step++) {
        const float *from = left.at + step * left.column;
        NK_HOLD(from);
#ifdef NK_BFLOAT16_H
        if (nk_rounds(l)) next = nk_bfloat_accumulate(sums, rows, vectors, from, apart, NK_BFLOAT16, next);
#endif
        if (nk_per_step(l) == 1) next = nk_float_accumulate(sums, rows, vectors, from, apart, NK_FLOAT32, next);
    }
    NK_UNROLL for (int r = 0; r < rows; r++)
        NK_UNROLL for (int v = 0; v < vectors; v++) nk_store_floats(out + (r * vectors + v) * NK_LANES, sums[r][v]);
}

/* The same for `count` rows, which are whole tiles, or those and `rest`. */
NK_INLINE void nk_block_product(const nk_attention_layer *l, int count, int rest, float *out, const nk_vec *kept,
                                nk_floats left, const float *right, int length) {
    const nk_tile tile = l->tile;
    const ptrdiff_t width = tile.vectors * NK_LANES;
    nk_floats rows = left;
    ptrdiff_t row = 0;
    NK_ROLLED for (; row + tile.rows <= count; row += tile.rows) {
        rows.at = left.at + row * left.row;
        nk_block_tile(l, tile.rows, out + row * width, kept, rows, right, length);
    }
    if (!rest || row == count) return;
    rows.at = left.at + row * left.row;
    nk_block_tile(l, rest, out + row * width, kept, rows, right, length);
}

NK_INLINE nk_vec nk_score(const nk_attention_layer *l, const nk_task *task, nk_vec x, ptrdiff_t query, ptrdiff_t key) {
    const nk_matrix *b = &l->bias, *m = &l->mask;
    const nk_vec zero = nk_splat(0.0f);
    const int lanes = nk_width(l->queries);
    const ptrdiff_t at = query * b->row + key * b->column;
    const nk_vec bias = l->has_bias ? nk_load(b->type, task->operand[4], at, b->row, lanes) : zero;
    if (nk_rounds(l)) x = nk_mul(x, nk_splat(l->scores.scale));
    if (l->scores.cap != 0.0f) x = nk_mul(nk_apply(&l->capping, x), nk_splat(l->scores.cap));
    if (l->has_bias) x = nk_add(x, bias);
    if (!l->has_mask) return x;
    const nk_vec mask = nk_load(m->type, task->operand[5], query * m->row + key * m->column, m->row, lanes);
    const nk_vec fill = nk_add(nk_splat(l->scores.fill), l->scores.mask_first ? bias : zero);
    return l->scores.masks_if ? nk_if_less(zero, mask, fill, x) : nk_if_less(zero, mask, x, fill);
}

/* e^x up to x = 0. At -88 the power of two has no bits left, so a masked key weighs exactly nothing. */
NK_INLINE nk_vec nk_weight(nk_vec x) { return nk_exp_plus(1.0f, x, -88.0f, 0.0f, 0.0f); }

/* Turns a chunk's products into weights. `kept` gets what the earlier chunks' sums shrink by under the new maximum. */
NK_INLINE void nk_weigh(const nk_attention_layer *l, const nk_task *task, int block, nk_range keys, float *scores,
                        nk_vec largest[], nk_vec totals[], nk_vec kept[]) {
    const int vectors = l->tile.vectors, scales = nk_rounds(l) && l->scores.scale != 1.0f;
    nk_vec parts[NK_MAX_VECTORS];
    NK_UNROLL for (int v = 0; v < vectors; v++) kept[v] = largest[v], parts[v] = nk_splat(0.0f);
    float *at = scores;
    NK_ROLLED for (ptrdiff_t key = keys.first; key < keys.last; key++) {
        NK_UNROLL for (int v = 0; v < vectors; v++, at += NK_LANES) {
            const nk_vec x = nk_score(l, task, nk_load_floats(at), nk_first_query(l, block, v), key);
            if (l->has_bias || l->has_mask || l->scores.cap != 0.0f || scales) nk_store_floats(at, x);
            largest[v] = nk_max(largest[v], x);
        }
    }
    NK_ROLLED for (float *row = scores; row < at; row += vectors * NK_LANES) {
        NK_UNROLL for (int v = 0; v < vectors; v++) {
            const nk_vec weight = nk_weight(nk_sub(nk_load_floats(row + v * NK_LANES), largest[v]));
            nk_store_floats(row + v * NK_LANES, weight);
            parts[v] = nk_add(parts[v], weight);
        }
    }
    NK_UNROLL for (int v = 0; v < vectors; v++) {
        kept[v] = nk_weight(nk_sub(kept[v], largest[v]));
        totals[v] = nk_fma(totals[v], kept[v], parts[v]);
    }
}

NK_INLINE void nk_attention(const nk_attention_layer *l, const nk_task *shared) {
    const nk_task task = *shared; /* which a store cannot change */
    const int width = l->tile.vectors * NK_LANES, rows = l->tile.rows;
    float *const queries = (float *)(void *)task.scratch, *const sums = queries + l->depth * width;
    float *const scores = sums + l->value_depth * width, *const widened = scores + l->chunk * width;
    const nk_range blocks = nk_share(&task, NK_CEIL_DIV(l->queries, width), 0);
    for (int block = blocks.first; block < blocks.last; block++) {
        nk_vec largest[NK_MAX_VECTORS], totals[NK_MAX_VECTORS], kept[NK_MAX_VECTORS];
        /* The lowest float: from minus infinity, a chunk that is wholly masked would give NaN. */
        NK_UNROLL for (int v = 0; v < l->tile.vectors; v++)
            largest[v] = nk_splat(-0x1.fffffep127f), totals[v] = nk_splat(0.0f);
        nk_load_queries(l, queries, task.operand[1], block);
        if (nk_rounds(l)) nk_round_rows(l, queries, l->depth);
        NK_ROLLED for (int i = 0; i < l->value_depth * width; i += NK_LANES) nk_store_floats(sums + i, nk_splat(0.0f));
        NK_ROLLED for (int first = 0; first < l->keys; first += l->chunk) {
            const nk_range chunk = {first, NK_MIN(first + l->chunk, l->keys)};
            const int count = chunk.last - first;
            const nk_floats keys = nk_keys(l, task.operand[2], chunk, widened);
            nk_block_product(l, count, l->keys % rows, scores, NULL, keys, queries, l->depth);
            nk_weigh(l, &task, block, chunk, scores, largest, totals, kept);
            if (nk_rounds(l)) nk_round_rows(l, scores, count);
            const nk_floats values = nk_as_floats(l, &l->value, task.operand[3], chunk, l->value_depth, widened);
            const nk_floats turned = {values.at, values.column, values.row};
            nk_block_product(l, l->value_depth, l->value_depth % rows, sums, kept, turned, scores, count);
        }
        nk_store_results(l, task.operand[0], sums, totals, block);
    }
}

#endif
