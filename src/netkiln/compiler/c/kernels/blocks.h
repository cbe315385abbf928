/* How a direct convolution, float or integer, is cut up. A unit of work is one block of output pixels times one panel
 * of output channels. Weights are packed as [group][panel][kernel row][kernel column][input channel][the panel's
 * channels]; the last panel may be narrower. An input that the products cannot read as it is, because it needs
 * padding or has another type or order, is first staged in scratch, block by block.
 */
#ifndef NK_BLOCKS_H
#define NK_BLOCKS_H

#include "base.h"

typedef struct {
    nk_image in, out;
    nk_window window;
    int groups;
    nk_type weight_type;
    nk_tile tile;
    int block;    /* pixels, a multiple of tile.rows */
    int depth;    /* input channels per group, as staged and as packed */
    int staged_w; /* the width of staged rows, or 0 to read the input where it is */
    int planes;   /* each staged row holds its channels one after another, and weights are [channel][kernel column] */
    int prefetch; /* bytes of the next panel to fetch per step, where weights come from far memory */
    int per_row;  /* in a chain: pixels per row of the task */
} nk_blocking;

/* The pixels from `begin` to `end`, times some panels of one group. Staging starts at output row `top`. */
typedef struct {
    unsigned top, begin, end;
    int group;
    nk_range panels;
} nk_block;

typedef struct {
    ptrdiff_t y, x;
} nk_point;

NK_INLINE int nk_panel_width(const nk_blocking *b) { return b->tile.vectors * NK_LANES; }
NK_INLINE int nk_panels(const nk_blocking *b) { return NK_CEIL_DIV(b->out.c / b->groups, nk_panel_width(b)); }

NK_INLINE nk_range nk_task_pixels(const nk_blocking *b, const nk_task *task) {
    return b->per_row ? nk_share(task, 0, b->per_row) : (nk_range){0, b->out.h * b->out.w};
}

/* Whether a task's last tile can run past its pixels. */
NK_INLINE int nk_is_ragged(const nk_blocking *b) { return (b->per_row ? b->per_row : b->out.h * b->out.w) % b->tile.rows != 0; }

/* In a single column of pixels, such a tile is moved back instead. It stays in its block, which no other worker writes. */
NK_INLINE int nk_moves_back(const nk_blocking *b) {
    return nk_is_ragged(b) && b->out.w == 1 && !b->staged_w && (b->per_row ? b->per_row : b->out.h) > b->tile.rows;
}

/* A block has at least this many pixels. Fewer join the block before them. */
NK_INLINE int nk_least_block(const nk_blocking *b) { return nk_moves_back(b) ? b->tile.rows : 1; }

NK_INLINE nk_range nk_task_units(const nk_blocking *b, const nk_task *task) {
    const nk_range pixels = nk_task_pixels(b, task);
    const int units = (pixels.last - pixels.first - nk_least_block(b) + b->block) / b->block * b->groups * nk_panels(b);
    return b->per_row ? (nk_range){0, units} : nk_share(task, units, 0);
}

/* Takes the first of `units`, and those after it that read the same input. */
NK_INLINE nk_block nk_take_block(const nk_blocking *b, const nk_task *task, nk_range *units) {
    const nk_range pixels = nk_task_pixels(b, task);
    const int panels = nk_panels(b), panel = units->first % panels, count = NK_MIN(panels - panel, units->last - units->first);
    const int group = units->first / panels % b->groups, begin = pixels.first + units->first / panels / b->groups * b->block;
    const int end = pixels.last - begin < b->block + nk_least_block(b) ? pixels.last : begin + b->block;
    units->first += count;
    return (nk_block){b->staged_w ? (unsigned)(begin / b->out.w) : 0, (unsigned)begin, (unsigned)end, group, {panel, panel + count}};
}

NK_INLINE int nk_is_narrow(const nk_blocking *b, int panel) {
    return b->out.c / b->groups % nk_panel_width(b) != 0 && (nk_panels(b) == 1 || panel == nk_panels(b) - 1);
}

/* The panel's first channel in the output, and among the packed weights, where groups are whole vectors. */
NK_INLINE int nk_panel_channel(const nk_blocking *b, int group, int panel) { return group * (b->out.c / b->groups) + panel * nk_panel_width(b); }

NK_INLINE ptrdiff_t nk_packed_channel(const nk_blocking *b, int group, int panel) {
    return group * NK_CEIL_DIV(b->out.c / b->groups, NK_LANES) * NK_LANES + panel * nk_panel_width(b);
}

/* Strides of what the products read. Where neighbouring pixels touch, a row of the window is one run. */
NK_INLINE ptrdiff_t nk_source_pixel(const nk_blocking *b) { return b->planes ? 1 : b->staged_w ? b->depth : b->in.pixel; }
NK_INLINE ptrdiff_t nk_source_row(const nk_blocking *b) { return b->staged_w ? (ptrdiff_t)b->staged_w * b->depth : b->in.row; }
NK_INLINE int nk_runs(const nk_blocking *b) { return nk_source_pixel(b) == b->depth && b->window.dilation_w == 1 ? 1 : b->window.kernel_w; }
NK_INLINE int nk_run(const nk_blocking *b) { return b->window.kernel_w / nk_runs(b) * b->depth; }

NK_INLINE ptrdiff_t nk_run_start(const nk_blocking *b, int ky, int kx) {
    return ky * b->window.dilation_h * nk_source_row(b) + kx * b->window.dilation_w * nk_source_pixel(b);
}

/* From each pixel of a tile to the next, or (0, 0) if that varies. */
NK_INLINE nk_point nk_tile_direction(const nk_blocking *b) {
    const int across = b->out.w % b->tile.rows == 0;
    return (nk_point){!across && b->out.w == 1 && (!nk_is_ragged(b) || nk_moves_back(b)), across};
}

NK_INLINE int nk_is_regular(const nk_blocking *b) { return nk_tile_direction(b).y || nk_tile_direction(b).x; }

/* Row `r` of the tile that starts at pixel `first`. Rows past the end repeat the last pixel, and store it again. */
NK_INLINE nk_point nk_tile_pixel(const nk_blocking *b, nk_block block, unsigned first, int r) {
    const unsigned width = (unsigned)b->out.w, rows = (unsigned)b->tile.rows;
    if (nk_tile_direction(b).x) return (nk_point){first / width, (ptrdiff_t)(first % width) + r};
    if (nk_tile_direction(b).y) return (nk_point){(ptrdiff_t)(nk_moves_back(b) ? NK_MIN(first, block.end - rows) : first) + r, 0};
    const unsigned pixel = nk_is_ragged(b) ? NK_MIN(first + (unsigned)r, block.end - 1) : first + (unsigned)r;
    return (nk_point){pixel / width, pixel % width};
}

NK_INLINE ptrdiff_t nk_window_at(const nk_blocking *b, ptrdiff_t y, ptrdiff_t x) {
    return y * b->window.stride_h * nk_source_row(b) + x * b->window.stride_w * nk_source_pixel(b);
}

/* Where the window of a tile's first pixel starts in what the products read. Each row's is `apart` from there. */
NK_INLINE ptrdiff_t nk_tile_windows(const nk_blocking *b, nk_block block, unsigned first, ptrdiff_t apart[NK_MAX_ROWS]) {
    const nk_point corner = nk_tile_pixel(b, block, first, 0), direction = nk_tile_direction(b);
    NK_UNROLL for (int r = 0; r < b->tile.rows; r++) {
        const nk_point at = nk_tile_pixel(b, block, first, r);
        apart[r] = nk_is_regular(b) ? r * nk_window_at(b, direction.y, direction.x) : nk_window_at(b, at.y - corner.y, at.x - corner.x);
        if (r && !nk_is_regular(b)) NK_HOLD(apart[r]);
    }
    return nk_window_at(b, corner.y - (ptrdiff_t)block.top, corner.x);
}

/* The steps of a product in each pass of its loop. With two, clang spills, and so does gcc for x86 and 32-bit Arm. */
#ifndef NK_STEPS_A_PASS
#if defined(__clang__) || defined(NK_X86_VECTORS) || defined(__arm__)
#define NK_STEPS_A_PASS 1
#else
#define NK_STEPS_A_PASS 2
#endif
#endif

/* Fetches the part of the next panel that is due in one pass. */
NK_INLINE uintptr_t nk_fetch_ahead(const nk_blocking *b, uintptr_t ahead) {
    NK_UNROLL for (int line = 0; line < NK_CEIL_DIV(b->prefetch * NK_STEPS_A_PASS, 64); line++) NK_PREFETCH(ahead + (uintptr_t)line * 64);
    return ahead + (uintptr_t)(b->prefetch * NK_STEPS_A_PASS);
}

/* The input rows, padding included, that a block reads, and the staged columns that lie inside the image. */
NK_INLINE nk_range nk_staged_rows(const nk_blocking *b, nk_block block) {
    const nk_window *w = &b->window;
    const int bottom = (int)((block.end - 1) / (unsigned)b->out.w);
    return (nk_range){(int)block.top * w->stride_h - w->pad_top, bottom * w->stride_h + (w->kernel_h - 1) * w->dilation_h - w->pad_top + 1};
}

NK_INLINE nk_range nk_staged_columns(const nk_blocking *b) {
    const int left = NK_MIN(b->window.pad_left, b->staged_w);
    return (nk_range){left, NK_MIN(left + b->in.w, b->staged_w)};
}

#endif
