/* A matrix product of float32, as dense and pointwise layers are. arithmetic.h has the operands.
 *
 * Networks have many of these, which differ in little but their sizes. So the sizes are read at run time, and all the
 * layers with one tile and one epilogue share one function, which saves most of the time to compile them.
 *
 * Workers share out the pixels or the panels, whichever is more even. A task has at least one tile of pixels, and its
 * last tile is moved back to end with it. Weights are packed as [panel][input channel][the panel's channels].
 */
#ifndef NK_DENSE_H
#define NK_DENSE_H

#include "float.h"

/* What layers share. The images' strides are those of nk_dense_layer. */
typedef struct {
    nk_type out_type;
    nk_epilogue epilogue;
    nk_tile tile;
    int last;     /* channels in the last panel */
    int prefetch; /* bytes of the next panel to fetch per step, where weights come from far memory */
} nk_dense_tiles_layer;

typedef struct {
    void (*tiles)(const nk_task *task); /* finds this struct as its last operand */
    int pixels, per_row, depth, panels;
    int block; /* the most whole tiles that every panel passes over at a time */
    ptrdiff_t in_pixel, out_pixel, residual_pixel;
} nk_dense_layer;

NK_INLINE void nk_dense(const nk_dense_layer *l, const nk_task *task) {
    nk_task own = *task;
    own.operand[NK_OPERANDS - 1] = (char *)(uintptr_t)l;
    l->tiles(&own);
}

/* Computes `channels` channels from `c` for a block of pixels. */
NK_INLINE void nk_dense_panel(const nk_dense_tiles_layer *form, const nk_dense_layer *l, nk_operands o, nk_range pixels,
                              int c, int channels) {
    const int rows = form->tile.rows, vectors = NK_CEIL_DIV(channels, NK_LANES);
    const nk_image out = {.type = form->out_type, .row = l->out_pixel};
    nk_epilogue epilogue = form->epilogue;
    epilogue.residual.row = l->residual_pixel;
    const ptrdiff_t panel_bytes = (ptrdiff_t)l->depth * vectors * NK_BYTES;
    uintptr_t ahead = (uintptr_t)o.weights + (uintptr_t)panel_bytes;
    ptrdiff_t apart[NK_MAX_ROWS];
    NK_UNROLL for (int r = 0; r < rows; r++) apart[r] = r * l->in_pixel;

    NK_ROLLED for (int next = pixels.first; next < pixels.last; next += rows) {
        const nk_point at = {NK_MIN(next, pixels.last - rows), 0};
        const nk_destination to = {&at, {1, 0}, rows, rows, rows, c, channels};
        nk_vec sums[NK_MAX_ROWS][NK_MAX_VECTORS], factors[NK_MAX_VECTORS];
        /* A residual was written layers ago. It arrives while the products are computed. */
        if (epilogue.residual.c && !l->per_row) {
            const float *other = (const float *)(const void *)o.residual + at.y * l->residual_pixel + c;
            NK_HOLD(other);
            NK_EACH_SUM(rows, NK_CEIL_DIV(channels, 16)) NK_PREFETCH(other + r * l->residual_pixel + v * 16);
        }
        const float *from = (const float *)(const void *)o.in + at.y * l->in_pixel;
        const char *w = o.weights, *const end = w + panel_bytes;
        NK_EACH_SUM(rows, vectors) sums[r][v] = nk_float_zero();
        NK_ROLLED do {
            NK_HOLD(from);
            w = nk_float_accumulate(sums, rows, vectors, from++, apart, NK_FLOAT32, w);
            NK_UNROLL for (int line = 0; line < form->prefetch; line += 64) NK_PREFETCH(ahead + (uintptr_t)line);
            ahead += (uintptr_t)form->prefetch;
        } while (w < end);
        NK_UNROLL for (int v = 0; v < vectors; v++) factors[v] = nk_float_load_factors(&epilogue, o, c + v * NK_LANES);
        nk_float_finish(&epilogue, &out, o, to, factors, sums);
    }
}

NK_INLINE void nk_dense_tiles(const nk_dense_tiles_layer *form, const nk_task *task) {
    const nk_dense_layer l = *(const nk_dense_layer *)(const void *)task->operand[NK_OPERANDS - 1];
    const nk_operands whole = nk_operands_of(task);
    const int rows = form->tile.rows, width = form->tile.vectors * NK_LANES, workers = task->workers;
    const nk_range all = l.per_row ? nk_share(task, 0, l.per_row) : (nk_range){0, l.pixels};
    const int count = (all.last - all.first) / rows;
    const int by_panels = (int64_t)NK_CEIL_DIV(l.panels, workers) * count
                          < (int64_t)NK_CEIL_DIV(count, workers) * l.panels;
    const nk_range tiles = by_panels ? (nk_range){0, count} : nk_share(task, count, 0);
    const nk_range panels = by_panels ? nk_share(task, l.panels, 0) : (nk_range){0, l.panels};

    for (int tile = tiles.first, blocks = NK_CEIL_DIV(tiles.last - tile, l.block); blocks > 0; blocks--) {
        const int first = all.first + tile * rows;
        tile += (tiles.last - tile) / blocks;
        const nk_range pixels = {first, tile == count ? all.last : all.first + tile * rows};
        nk_operands o = whole;
        for (int panel = panels.first; panel < panels.last; panel++) {
            const int c = panel * width;
            o.weights = whole.weights + (ptrdiff_t)c * l.depth * (ptrdiff_t)sizeof(float);
            if (form->last < width && panel == l.panels - 1) nk_dense_panel(form, &l, o, pixels, c, form->last);
            else nk_dense_panel(form, &l, o, pixels, c, width);
        }
    }
}

#endif
