/* Winograd convolution of integers, with exactly the sums of the direct one. winograd_tiles.h has the layout; here a
 * lane holds two input channels. Operands: output, input, weights, table of rescale.h.
 *
 * The points are 0, 1, -1, perhaps 2 and -2, and infinity. Transformed inputs and weights fit 16 bits. The weights are
 * scaled to clear the transform's fractions, so the result is `2^shift * odd` times the sum, modulo 2^32, however often
 * it overflowed on the way. Planning proves from the weights that the sum fits the bits that this leaves.
 */
#ifndef NK_INTEGER_WINOGRAD_H
#define NK_INTEGER_WINOGRAD_H

#include "integer_tile.h"
#include "winograd_tiles.h"

typedef struct {
    nk_tiling tiling;
    nk_rescaling rescaling;
    int zero;        /* of the input */
    int32_t inverse; /* of `odd`, modulo 2^32 */
    int shift;
} nk_integer_winograd_layer;

#define NK_SHORTS (2 * NK_LANES)

NK_INLINE void nk_transform_shorts(int points, const nk_shorts d[NK_MAX_POINTS], nk_shorts *to, ptrdiff_t stride) {
    if (points == 1) {
        to[0] = d[0];
    } else if (points == 4) {
        to[0] = d[2] - d[0];
        to[stride] = d[2] + d[1];
        to[2 * stride] = d[2] - d[1];
        to[3 * stride] = d[3] - d[1];
    } else {
        const nk_shorts even = d[4] - d[2], odd = d[3] - d[1], far_even = d[4] - d[2] * 4, far_odd = d[3] - d[1] * 4;
        to[0] = even + (d[0] - d[2]) * 4;
        to[stride] = far_even + far_odd;
        to[2 * stride] = far_even - far_odd;
        to[3 * stride] = even + odd * 2;
        to[4 * stride] = even - odd * 2;
        to[5 * stride] = d[5] - d[3] - odd * 4;
    }
}

/* With six points, the weights at infinity are stored halved, or they would not fit. */
NK_INLINE void nk_transform_words(int points, int outputs, const nk_words *from, ptrdiff_t stride, nk_words y[NK_MAX_POINTS]) {
    y[0] = from[0];
    NK_UNROLL for (int pair = 0; pair < points / 2 - 1; pair++) {
        const nk_words plus = from[(2 * pair + 1) * stride], minus = from[(2 * pair + 2) * stride];
        NK_UNROLL for (int j = 0; j < outputs; j++) {
            const nk_words term = (j % 2 ? plus - minus : plus + minus) << pair * j;
            y[j] = pair == 0 && j > 0 ? term : y[j] + term;
        }
    }
    if (points > 1) y[outputs - 1] += from[(points - 1) * stride] << (points == 6);
}

/* Transforms the input patch whose corner is (top, left). With `clipped`, what lies outside the image is zero. */
NK_INLINE void nk_integer_patch(const nk_integer_winograd_layer *l, const uint8_t *in, int top, int left, int clipped, nk_shorts *to) {
    const nk_tiling *t = &l->tiling;
    const int count = NK_MIN(t->in.c, NK_SHORTS);
    NK_ROLLED for (int at = 0; at < t->in.c; at += NK_SHORTS, to += t->tile.rows) {
        nk_shorts half_done[6][6], d[NK_MAX_POINTS];
        NK_ROLLED for (int j = 0; j < t->points_w; j++) {
            const ptrdiff_t column = top * t->in.row + (left + j) * t->in.pixel + NK_MIN(at, t->in.c - count);
            NK_UNROLL for (int i = 0; i < t->points_h; i++) {
                const int outside = clipped && ((unsigned)(left + j) >= (unsigned)t->in.w || (unsigned)(top + i) >= (unsigned)t->in.h);
                d[i] = outside ? (nk_shorts){0} : nk_widen_to_shorts(in + (column + i * t->in.row), count, l->zero);
            }
            nk_transform_shorts(t->points_h, d, (nk_shorts *)half_done + j, 6);
        }
        NK_ROLLED for (int i = 0; i < t->points_h; i++) {
            NK_UNROLL for (int j = 0; j < t->points_w; j++) d[j] = half_done[i][j];
            nk_transform_shorts(t->points_w, d, to + i * t->points_w * (t->point_stride / NK_LANES), t->point_stride / NK_LANES);
        }
    }
}

NK_INLINE void nk_integer_multiply(const nk_tiling *t, const int32_t *transformed, int groups, const char *weights, int vectors, int32_t *products) {
    const int rows = t->tile.rows, depth = t->in.c / 2, rest = depth % NK_LANES, points = nk_points(t);
    const ptrdiff_t point_bytes = (ptrdiff_t)nk_parts(t) * depth * vectors * NK_BYTES;
    ptrdiff_t apart[NK_MAX_ROWS];
    NK_UNROLL for (int r = 0; r < rows; r++) apart[r] = r * NK_SHORTS;
    NK_ROLLED for (int point = 0; point < points; point++, weights += point_bytes) {
        const int32_t *from = transformed + point * t->point_stride;
        uintptr_t ahead = (uintptr_t)weights + (uintptr_t)NK_MAX(point_bytes, 4096);
        NK_ROLLED for (int group = 0; group < groups; group++) {
            const char *w = weights;
            nk_ints sums[NK_MAX_ROWS][NK_MAX_VECTORS];
            NK_UNROLL for (int r = 0; r < rows; r++)
                NK_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = nk_splat_int(0);
            NK_ROLLED for (int part = 0; part < nk_parts(t); part++) {
                NK_ROLLED for (int k = 0; k < depth / NK_LANES; k++, from += (rows - 1) * NK_LANES) {
                    NK_ROLLED for (int quads = NK_LANES / NK_QUAD; quads > 0; quads--, from += NK_QUAD) {
                        NK_HOLD(from);
                        NK_UNROLL for (int lane = 0; lane < NK_QUAD; lane++) {
                            w = nk_accumulate_shorts(sums, rows, vectors, (const char *)(from + lane), apart, w);
                            if (lane * 64 < t->prefetch) NK_PREFETCH(ahead + (uintptr_t)lane * 64);
                        }
                        ahead += (uintptr_t)t->prefetch;
                    }
                }
                if (rest) { /* The last vector was moved back, so its new channels are at its end. */
                    NK_ROLLED for (int lane = nk_width(depth) - rest; lane < nk_width(depth); lane++)
                        w = nk_accumulate_shorts(sums, rows, vectors, (const char *)(from + lane), apart, w);
                    from += rows * NK_LANES;
                }
            }
            int32_t *to = products + nk_products_at(t, group * rows, 0) + point * NK_LANES;
            NK_HOLD(to);
            NK_UNROLL for (int r = 0; r < rows; r++)
                NK_UNROLL for (int v = 0; v < vectors; v++) nk_store_ints(to + nk_products_at(t, r, v), sums[r][v]);
        }
    }
}

/* Transforms one tile's products back, for `count` channels from `c`. */
NK_INLINE void nk_integer_output(const nk_integer_winograd_layer *l, uint8_t *out, const int32_t *table, const nk_words *products,
                                 int tile, int c, int count) {
    const nk_tiling *t = &l->tiling;
    const int top = nk_tile_top(t, tile), left = nk_tile_left(t, tile), height = nk_tile_height(t, top), width = nk_tile_w(t), tall = nk_tile_h(t);
    const nk_factors factors[1] = {nk_channel_factors(&l->rescaling, table, c)};
    const nk_ints bias = nk_load_ints(table + c);
    nk_words half_done[6][6], y[NK_MAX_POINTS];
    uint8_t unwanted[NK_LANES];
    NK_ROLLED for (int j = 0; j < t->points_w; j++) {
        nk_transform_words(t->points_h, tall, products + j, t->points_w, y);
        NK_UNROLL for (int i = 0; i < tall; i++) half_done[i][j] = y[i];
    }
    NK_ROLLED for (int i = 0; i < height; i++) {
        nk_ints sums[NK_MAX_POINTS][NK_MAX_VECTORS];
        uint8_t *to[NK_MAX_POINTS];
        nk_transform_words(t->points_w, width, half_done[i], 1, y);
        NK_UNROLL for (int j = 0; j < width; j++) {
            sums[j][0] = ((nk_ints)(y[j] * (uint32_t)l->inverse) >> l->shift) + bias;
            to[j] = nk_column_exists(t, left, j) ? out + (top + i) * t->out.row + (left + j) * t->out.pixel + c : unwanted;
        }
        nk_finish_sums(&l->rescaling, factors, sums, width, count, to, t->out.pixel == count && t->out.w % width == 0);
    }
}

NK_INLINE void nk_integer_winograd(const nk_integer_winograd_layer *l, const nk_task *task) {
    const nk_tiling *t = &l->tiling;
    const int panels = nk_tiling_panels(t), panel_width = t->tile.vectors * NK_LANES;
    const nk_range all = nk_task_tiles(t, task), units = nk_tiling_units(t, task);
    uint8_t *const out = (uint8_t *)task->operand[0];
    const uint8_t *const in = (const uint8_t *)task->operand[1];
    const int32_t *const table = (const int32_t *)(void *)task->operand[3];
    int32_t *const transformed = (int32_t *)(void *)task->scratch, *const products = transformed + nk_points(t) * t->point_stride;

    for (int unit = units.first; unit < units.last;) {
        const nk_range tiles = nk_block_tiles(t, all, unit);
        const int groups = (tiles.last - tiles.first) / t->tile.rows, real_last = NK_MIN(tiles.last, all.last);
        NK_ROLLED for (int next = tiles.first; next < tiles.last; next++) {
            const int tile = NK_MIN(next, real_last - 1); /* The last group is filled up with its last tile. */
            NK_ROLLED for (int part = 0; part < nk_parts(t); part++) {
                const int top = nk_patch_top(t, tile, part), left = nk_patch_left(t, tile, part);
                nk_shorts *const patch = (nk_shorts *)(void *)(transformed + nk_patch_at(t, next - tiles.first, part, NK_CEIL_DIV(t->in.c, NK_SHORTS)));
                if (nk_patch_is_inside(t, top, left)) nk_integer_patch(l, in, top, left, 0, patch);
                else nk_integer_patch(l, in, top, left, 1, patch);
            }
        }
        for (int panel = unit % panels; panel < panels && unit < units.last; panel++, unit++) {
            const char *weights = task->operand[2] + (ptrdiff_t)sizeof(int16_t) * panel * panel_width * nk_points(t) * nk_parts(t) * t->in.c;
            const int narrow = nk_last_vectors(t) != t->tile.vectors && panel == panels - 1, vectors = narrow ? nk_last_vectors(t) : t->tile.vectors;
            if (narrow) nk_integer_multiply(t, transformed, groups, weights, nk_last_vectors(t), products);
            else nk_integer_multiply(t, transformed, groups, weights, t->tile.vectors, products);

            NK_ROLLED for (int tile = tiles.first; tile < real_last; tile++) {
                NK_ROLLED for (int v = 0; v < vectors; v++) {
                    const nk_words *from = (const nk_words *)(void *)(products + nk_products_at(t, tile - tiles.first, v));
                    const int c = panel * panel_width + v * NK_LANES;
                    if (t->out.c % NK_LANES == 0 || c + NK_LANES <= t->out.c) nk_integer_output(l, out, table, from, tile, c, NK_LANES);
                    else nk_integer_output(l, out, table, from, tile, c, t->out.c % NK_LANES);
                }
            }
        }
    }
}

#endif
