/* How a Winograd convolution, float or integer, is cut up. At stride 1, tiles of the input are transformed, multiplied
 * point by point with transformed weights, and transformed back. Each axis has its own number of points, so the same
 * code gives F(4x4, 3x3), F(4x2, 3x3), F(2x2, 5x5) and the one-dimensional F(6, 3).
 *
 * A long window may be cut into parts, 7 taps into 4 and 4, which leaves more outputs to a tile. Each part has its own
 * patch of the input, and counts as further input channels. The last part is moved back to end with the window, and
 * its weights are zero where it overlaps.
 *
 * A unit of work is one block of tiles times one panel of output channels. Weights are packed as
 * [panel][point][part][input channel][the panel's channels]. Scratch holds the block's transformed input as
 * [point][group of tile.rows tiles][part][vector of channels][tile][lane], which a product reads from start to end,
 * and then one panel's products as [tile][vector][point].
 */
#ifndef NK_WINOGRAD_TILES_H
#define NK_WINOGRAD_TILES_H

#include "base.h"

#define NK_MAX_POINTS 8
/* Steps of a product that are unrolled. */
#define NK_QUAD NK_MIN(NK_LANES, 4)

typedef struct {
    nk_image in, out;
    nk_window window;
    int points_h, points_w; /* 1 (no transform), 4, 6 or 8 */
    int part_h, part_w;     /* taps in a part of the window */
    nk_tile tile;
    int groups;             /* the most groups of tile.rows tiles in a block */
    int per_row;            /* 1 in a chain, whose tasks start at a row of tiles */
    ptrdiff_t point_stride; /* lanes between points in scratch; off a power of two, or they share cache sets */
    int prefetch;           /* bytes of the next point's weights to fetch per NK_QUAD steps */
} nk_tiling;

NK_INLINE int nk_points(const nk_tiling *t) { return t->points_h * t->points_w; }
NK_INLINE int nk_tile_h(const nk_tiling *t) { return t->points_h - t->part_h + 1; }
NK_INLINE int nk_tile_w(const nk_tiling *t) { return t->points_w - t->part_w + 1; }
NK_INLINE int nk_tiles_across(const nk_tiling *t) { return NK_CEIL_DIV(t->out.w, nk_tile_w(t)); }
NK_INLINE int nk_tiles(const nk_tiling *t) { return nk_tiles_across(t) * NK_CEIL_DIV(t->out.h, nk_tile_h(t)); }
NK_INLINE int nk_tile_top(const nk_tiling *t, int tile) { return tile / nk_tiles_across(t) * nk_tile_h(t); }
NK_INLINE int nk_tile_left(const nk_tiling *t, int tile) { return tile % nk_tiles_across(t) * nk_tile_w(t); }
NK_INLINE int nk_tiling_panels(const nk_tiling *t) { return NK_CEIL_DIV(t->out.c, t->tile.vectors * NK_LANES); }

NK_INLINE int nk_parts_across(const nk_tiling *t) { return NK_CEIL_DIV(t->window.kernel_w, t->part_w); }
NK_INLINE int nk_parts(const nk_tiling *t) { return nk_parts_across(t) * NK_CEIL_DIV(t->window.kernel_h, t->part_h); }

/* The corner of the input patch for one part of a tile. */
NK_INLINE int nk_patch_top(const nk_tiling *t, int tile, int part) {
    return nk_tile_top(t, tile) - t->window.pad_top + NK_MIN(part / nk_parts_across(t) * t->part_h, t->window.kernel_h - t->part_h);
}

NK_INLINE int nk_patch_left(const nk_tiling *t, int tile, int part) {
    return nk_tile_left(t, tile) - t->window.pad_left + NK_MIN(part % nk_parts_across(t) * t->part_w, t->window.kernel_w - t->part_w);
}

NK_INLINE int nk_last_vectors(const nk_tiling *t) { return NK_CEIL_DIV(t->out.c, NK_LANES) - (nk_tiling_panels(t) - 1) * t->tile.vectors; }

NK_INLINE nk_range nk_task_tiles(const nk_tiling *t, const nk_task *task) {
    if (!t->per_row) return (nk_range){0, nk_tiles(t)};
    return (nk_range){task->top / nk_tile_h(t) * nk_tiles_across(t), NK_CEIL_DIV(task->bottom, nk_tile_h(t)) * nk_tiles_across(t)};
}

NK_INLINE int nk_groups(const nk_tiling *t, nk_range tiles) { return NK_CEIL_DIV(tiles.last - tiles.first, t->tile.rows); }

NK_INLINE nk_range nk_tiling_units(const nk_tiling *t, const nk_task *task) {
    const int units = NK_CEIL_DIV(nk_groups(t, nk_task_tiles(t, task)), t->groups) * nk_tiling_panels(t);
    return t->per_row ? (nk_range){0, units} : nk_share(task, units, 0);
}

/* The tiles of the block that a unit belongs to, as whole groups. Blocks are as even as they can be. */
NK_INLINE nk_range nk_block_tiles(const nk_tiling *t, nk_range all, int unit) {
    const int groups = nk_groups(t, all), blocks = NK_CEIL_DIV(groups, t->groups), block = unit / nk_tiling_panels(t);
    const int first = (int)((int64_t)block * groups / blocks), last = (int)((int64_t)(block + 1) * groups / blocks);
    return (nk_range){all.first + first * t->tile.rows, all.first + last * t->tile.rows};
}

NK_INLINE int nk_patch_is_inside(const nk_tiling *t, int top, int left) {
    return top >= 0 && left >= 0 && top + t->points_h <= t->in.h && left + t->points_w <= t->in.w;
}

/* In lanes: where a part of the block's tile number `index` starts at each point, and where its products for vector `v` do. */
NK_INLINE ptrdiff_t nk_patch_at(const nk_tiling *t, int index, int part, int input_vectors) {
    return ((index / t->tile.rows * nk_parts(t) + part) * t->tile.rows * input_vectors + index % t->tile.rows) * NK_LANES;
}

NK_INLINE ptrdiff_t nk_products_at(const nk_tiling *t, int index, int v) {
    return ((ptrdiff_t)index * t->tile.vectors + v) * (nk_points(t) + 1) * NK_LANES;
}

NK_INLINE int nk_tile_height(const nk_tiling *t, int top) { return t->out.h % nk_tile_h(t) ? NK_MIN(nk_tile_h(t), t->out.h - top) : nk_tile_h(t); }
NK_INLINE int nk_column_exists(const nk_tiling *t, int left, int j) { return j <= (t->out.w - 1) % nk_tile_w(t) || left + j < t->out.w; }

#endif
