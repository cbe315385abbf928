/* Winograd convolution of floats. winograd_tiles.h has the layout. */
#ifndef NK_WINOGRAD_H
#define NK_WINOGRAD_H

#include "epilogue.h"
#include "tile.h"
#include "winograd_tiles.h"

typedef struct {
    nk_tiling tiling;
    nk_epilogue epilogue;
} nk_winograd_layer;

/* The points are 0, pairs of +p and -p, and infinity. These p keep rounding errors small; the packed weights use them too. */
NK_INLINE float nk_root(int points, int pair) {
    if (points == 6) return pair == 0 ? 0.625f : 1.5f;
    return pair == 0 ? 1.0f : pair == 1 ? 2.0f : 0.5f;
}

NK_INLINE nk_vec nk_add_scaled(nk_vec sum, float factor, nk_vec v) {
    return factor == 1.0f ? nk_add(sum, v) : factor == -1.0f ? nk_sub(sum, v) : nk_fma(nk_splat(factor), v, sum);
}

/* Applies the polynomial prod(x^2 - p^2), over all pairs but `skipped`, to d[0], d[2], d[4] and so on. */
NK_INLINE nk_vec nk_apply_pairs(int points, int skipped, const nk_vec *d) {
    const int count = points / 2 - 1 - (skipped >= 0);
    const float p = nk_root(points, skipped == 0), q = nk_root(points, skipped == 0 || skipped == 1 ? 2 : 1);
    const float a = p * p, b = q * q, c = nk_root(points, 2) * nk_root(points, 2);
    if (count == 0) return d[0];
    if (count == 1) return nk_add_scaled(d[2], -a, d[0]);
    if (count == 2) return nk_add_scaled(nk_add_scaled(d[4], -(a + b), d[2]), a * b, d[0]);
    return nk_add_scaled(nk_add_scaled(nk_add_scaled(d[6], -(a + b + c), d[4]), a * b + a * c + b * c, d[2]), -a * b * c, d[0]);
}

NK_INLINE void nk_transform_input(int points, const nk_vec d[NK_MAX_POINTS], float *to, ptrdiff_t stride) {
    if (points == 1) {
        nk_store_floats(to, d[0]);
        return;
    }
    nk_store_floats(to, nk_apply_pairs(points, -1, d));
    NK_UNROLL for (int pair = 0; pair < points / 2 - 1; pair++) {
        const nk_vec odd = nk_apply_pairs(points, pair, d + 1), even = nk_apply_pairs(points, pair, d + 2);
        nk_store_floats(to + (2 * pair + 1) * stride, nk_add_scaled(even, nk_root(points, pair), odd));
        nk_store_floats(to + (2 * pair + 2) * stride, nk_add_scaled(even, -nk_root(points, pair), odd));
    }
    nk_store_floats(to + (points - 1) * stride, nk_apply_pairs(points, -1, d + 1));
}

/* Output j is the sum over points of p^j times the product there. */
NK_INLINE void nk_transform_output(int points, int outputs, const float *from, ptrdiff_t stride, nk_vec y[NK_MAX_POINTS]) {
    y[0] = nk_load_floats(from);
    NK_UNROLL for (int pair = 0; pair < points / 2 - 1; pair++) {
        const nk_vec plus = nk_load_floats(from + (2 * pair + 1) * stride), minus = nk_load_floats(from + (2 * pair + 2) * stride);
        const nk_vec even = nk_add(plus, minus), odd = nk_sub(plus, minus);
        float power = 1.0f;
        NK_UNROLL for (int j = 0; j < outputs; j++, power *= nk_root(points, pair)) {
            const nk_vec term = j % 2 ? odd : even;
            y[j] = pair == 0 && j > 0 ? nk_mul(nk_splat(power), term) : nk_add_scaled(y[j], power, term);
        }
    }
    if (points > 1) y[outputs - 1] = nk_add(y[outputs - 1], nk_load_floats(from + (points - 1) * stride));
}

/* With `clipped`, what lies outside the image is zero. */
NK_INLINE nk_vec nk_patch_pixel(const nk_image *image, const float *in, int y, int x, int clipped) {
    if (clipped && ((unsigned)x >= (unsigned)image->w || (unsigned)y >= (unsigned)image->h)) return nk_splat(0.0f);
    return nk_load(NK_FLOAT32, in, y * image->row + x * image->pixel, 1, nk_width(image->c));
}

/* Transforms the input patch whose corner is (top, left): down each column, then along each row. */
NK_INLINE void nk_winograd_patch(const nk_tiling *t, const float *in, int top, int left, int clipped, float *to) {
    const int columns = t->points_h > 1 ? t->points_w : 0, rows = t->points_w > 1 ? t->points_h : 0;
    NK_ROLLED for (int at = 0; at < t->in.c; at += NK_LANES, to += t->tile.rows * NK_LANES) {
        const float *const from = in + nk_start(at, t->in.c);
        _Alignas(4 * NK_LANES) float half_done[NK_MAX_POINTS][NK_MAX_POINTS][NK_LANES];
        nk_vec d[NK_MAX_POINTS];
        NK_ROLLED for (int j = 0; j < columns; j++) {
            NK_UNROLL for (int i = 0; i < t->points_h; i++) d[i] = nk_patch_pixel(&t->in, from, top + i, left + j, clipped);
            nk_transform_input(t->points_h, d, rows ? (float *)half_done + j * NK_LANES : to, rows ? NK_MAX_POINTS * NK_LANES : t->point_stride);
        }
        NK_ROLLED for (int i = 0; i < rows; i++) {
            NK_UNROLL for (int j = 0; j < t->points_w; j++)
                d[j] = columns ? nk_load_floats(half_done[i][j]) : nk_patch_pixel(&t->in, from, top, left + j, clipped);
            nk_transform_input(t->points_w, d, to + i * t->points_w * t->point_stride, t->point_stride);
        }
    }
}

NK_INLINE void nk_winograd_multiply(const nk_tiling *t, const float *transformed, int groups, const char *weights, int vectors, float *products) {
    const int rows = t->tile.rows, points = nk_points(t), rest = t->in.c % NK_LANES;
    const ptrdiff_t point_bytes = (ptrdiff_t)sizeof(float) * nk_parts(t) * t->in.c * vectors * NK_LANES;
    ptrdiff_t apart[NK_MAX_ROWS];
    NK_UNROLL for (int r = 0; r < rows; r++) apart[r] = r * NK_LANES;
    NK_ROLLED for (int point = 0; point < points; point++, weights += point_bytes) {
        const float *from = transformed + point * t->point_stride;
        uintptr_t ahead = (uintptr_t)weights + (uintptr_t)NK_MAX(point_bytes, 4096);
        NK_ROLLED for (int group = 0; group < groups; group++) {
            const char *w = weights;
            nk_vec sums[NK_MAX_ROWS][NK_MAX_VECTORS];
            NK_UNROLL for (int r = 0; r < rows; r++)
                NK_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = nk_splat(0.0f);
            NK_ROLLED for (int part = 0; part < nk_parts(t); part++) {
                NK_ROLLED for (int k = 0; k < t->in.c / NK_LANES; k++, from += (rows - 1) * NK_LANES) {
                    NK_ROLLED for (int quads = NK_LANES / NK_QUAD; quads > 0; quads--, from += NK_QUAD) {
                        NK_HOLD(from);
                        NK_UNROLL for (int lane = 0; lane < NK_QUAD; lane++) {
                            w = nk_accumulate(sums, rows, vectors, from + lane, apart, NK_FLOAT32, w);
                            if (lane * 64 < t->prefetch) NK_PREFETCH(ahead + (uintptr_t)lane * 64);
                        }
                        ahead += (uintptr_t)t->prefetch;
                    }
                }
                if (rest) { /* The last vector was moved back, so its new channels are at its end. */
                    NK_ROLLED for (int lane = nk_width(t->in.c) - rest; lane < nk_width(t->in.c); lane++)
                        w = nk_accumulate(sums, rows, vectors, from + lane, apart, NK_FLOAT32, w);
                    from += rows * NK_LANES;
                }
            }
            float *to = products + nk_products_at(t, group * rows, 0) + point * NK_LANES;
            NK_HOLD(to);
            NK_UNROLL for (int r = 0; r < rows; r++)
                NK_UNROLL for (int v = 0; v < vectors; v++) nk_store_floats(to + nk_products_at(t, r, v), sums[r][v]);
        }
    }
}

/* Transforms one tile's products back, for `count` channels from `c`. */
NK_INLINE void nk_winograd_output(const nk_winograd_layer *l, nk_conv_operands o, const float *products, int tile, int c, int count) {
    const nk_tiling *t = &l->tiling;
    const int top = nk_tile_top(t, tile), left = nk_tile_left(t, tile), height = nk_tile_height(t, top), width = nk_tile_w(t), tall = nk_tile_h(t);
    const int columns = t->points_h > 1 ? t->points_w : 0;
    _Alignas(4 * NK_LANES) float half_done[NK_MAX_POINTS][NK_MAX_POINTS * NK_LANES];
    const nk_vec bias = nk_bias(o, c);
    nk_vec y[NK_MAX_POINTS];
    if (t->points_w == 1) {
        const nk_conv_operands here = nk_operands_at(&l->epilogue, &t->out, o, top, left, c);
        nk_transform_output(t->points_h, tall, products, NK_LANES, y);
        NK_UNROLL for (int i = 0; i < tall; i++)
            if (i < height) nk_finish(&l->epilogue, &t->out, here, i, 0, 0, count, nk_add(y[i], bias));
        return;
    }
    NK_ROLLED for (int j = 0; j < columns; j++) {
        nk_transform_output(t->points_h, tall, products + j * NK_LANES, t->points_w * NK_LANES, y);
        NK_UNROLL for (int i = 0; i < tall; i++) nk_store_floats(&half_done[i][j * NK_LANES], y[i]);
    }
    NK_ROLLED for (int i = 0; i < height; i++) {
        const nk_conv_operands here = nk_operands_at(&l->epilogue, &t->out, o, top + i, left, c);
        nk_transform_output(t->points_w, width, columns ? half_done[i] : products, NK_LANES, y);
        NK_UNROLL for (int j = 0; j < width; j++)
            if (nk_column_exists(t, left, j)) nk_finish(&l->epilogue, &t->out, here, 0, j, 0, count, nk_add(y[j], bias));
    }
}

NK_INLINE void nk_winograd(const nk_winograd_layer *l, const nk_task *task) {
    const nk_tiling *t = &l->tiling;
    const nk_conv_operands o = nk_conv_operands_of(task);
    const int panels = nk_tiling_panels(t), panel_width = t->tile.vectors * NK_LANES;
    const nk_range all = nk_task_tiles(t, task), units = nk_tiling_units(t, task);
    float *const transformed = (float *)(void *)task->scratch, *const products = transformed + nk_points(t) * t->point_stride;

    for (int unit = units.first; unit < units.last;) {
        const nk_range tiles = nk_block_tiles(t, all, unit);
        const int groups = (tiles.last - tiles.first) / t->tile.rows, real_last = NK_MIN(tiles.last, all.last);
        NK_ROLLED for (int next = tiles.first; next < tiles.last; next++) {
            const int tile = NK_MIN(next, real_last - 1); /* The last group is filled up with its last tile. */
            NK_ROLLED for (int part = 0; part < nk_parts(t); part++) {
                const int top = nk_patch_top(t, tile, part), left = nk_patch_left(t, tile, part);
                float *const patch = transformed + nk_patch_at(t, next - tiles.first, part, NK_CEIL_DIV(t->in.c, NK_LANES));
                if (nk_patch_is_inside(t, top, left)) nk_winograd_patch(t, (const float *)(const void *)o.in, top, left, 0, patch);
                else nk_winograd_patch(t, (const float *)(const void *)o.in, top, left, 1, patch);
            }
        }
        for (int panel = unit % panels; panel < panels && unit < units.last; panel++, unit++) {
            const char *weights = o.weights + (ptrdiff_t)sizeof(float) * panel * panel_width * nk_points(t) * nk_parts(t) * t->in.c;
            const int narrow = nk_last_vectors(t) != t->tile.vectors && panel == panels - 1, vectors = narrow ? nk_last_vectors(t) : t->tile.vectors;
            if (narrow) nk_winograd_multiply(t, transformed, groups, weights, nk_last_vectors(t), products);
            else nk_winograd_multiply(t, transformed, groups, weights, t->tile.vectors, products);

            NK_ROLLED for (int tile = tiles.first; tile < real_last; tile++) {
                NK_ROLLED for (int v = 0; v < vectors; v++) {
                    const float *from = products + nk_products_at(t, tile - tiles.first, v);
                    const int c = panel * panel_width + v * NK_LANES;
                    if (t->out.c % NK_LANES == 0 || c + NK_LANES <= t->out.c) nk_winograd_output(l, o, from, tile, c, NK_LANES);
                    else nk_winograd_output(l, o, from, tile, c, t->out.c % NK_LANES);
                }
            }
        }
    }
}

#endif
