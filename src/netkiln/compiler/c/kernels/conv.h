/* Direct convolution of floats, and with a 1x1 window any matrix product. blocks.h has the layout. */
#ifndef NK_CONV_H
#define NK_CONV_H

#include "epilogue.h"
#include "stage.h"
#include "tile.h"

typedef struct {
    nk_blocking blocking;
    nk_epilogue epilogue;
} nk_conv_layer;

/* A residual was written layers ago, and may be far away. It arrives while the tile's products are computed. */
NK_INLINE void nk_fetch_residual(const nk_conv_layer *l, nk_conv_operands o, nk_block block, unsigned first, int c, int channels) {
    const nk_blocking *b = &l->blocking;
    const nk_image *other = &l->epilogue.residual;
    if (NK_LANES == 1 || !other->c || !nk_is_regular(b) || b->per_row) return;
    const nk_point corner = nk_tile_pixel(b, block, first, 0), direction = nk_tile_direction(b);
    const char *const from = nk_operands_at(&l->epilogue, &b->out, o, corner.y, corner.x, c).residual;
    NK_UNROLL for (int r = 0; r < b->tile.rows; r++)
        NK_UNROLL for (int line = 0; line < channels * nk_size(other->type); line += 64)
            NK_PREFETCH(from + r * (direction.y * other->row + direction.x * other->pixel) * nk_size(other->type) + line);
}

NK_INLINE void nk_conv_finish(const nk_conv_layer *l, nk_conv_operands o, nk_block block, unsigned first, int c, int channels,
                              nk_vec sums[NK_MAX_ROWS][NK_MAX_VECTORS]) {
    const nk_blocking *b = &l->blocking;
    const int rows = b->tile.rows, vectors = NK_CEIL_DIV(channels, NK_LANES);
    const nk_point corner = nk_tile_pixel(b, block, first, 0), direction = nk_tile_direction(b);
    nk_conv_operands here = nk_operands_at(&l->epilogue, &b->out, o, corner.y, corner.x, c);
    NK_UNROLL for (int v = 0; v < vectors; v++) {
        const nk_vec bias = nk_bias(here, v * NK_LANES);
        NK_UNROLL for (int r = 0; r < rows; r++) sums[r][v] = nk_add(sums[r][v], bias);
    }
    NK_UNROLL for (int r = 0; r < rows; r++) {
        const nk_point at = nk_tile_pixel(b, block, first, r);
        if (r && !nk_is_regular(b)) here = nk_operands_at(&l->epilogue, &b->out, o, at.y, at.x, c);
        NK_UNROLL for (int v = 0; v < vectors; v++) {
            const int count = NK_MIN(NK_LANES, channels - v * NK_LANES);
            nk_finish(&l->epilogue, &b->out, here, r * direction.y, r * direction.x, v * NK_LANES, count, sums[r][v]);
        }
    }
}

/* Computes `channels` channels from `c` for a block's pixels. */
NK_INLINE void nk_conv_panel(const nk_conv_layer *l, nk_conv_operands o, const float *source, nk_block block,
                             const char *weights, int c, int channels) {
    const nk_blocking *b = &l->blocking;
    const int rows = b->tile.rows, vectors = NK_CEIL_DIV(channels, NK_LANES), runs = nk_runs(b), run = nk_run(b);
    uintptr_t ahead = (uintptr_t)weights + (uintptr_t)(b->window.kernel_h * runs * run) * vectors * NK_LANES * nk_size(b->weight_type);

    NK_ROLLED for (unsigned first = block.begin; first < block.end; first += (unsigned)rows) {
        ptrdiff_t apart[NK_MAX_ROWS];
        const float *const corner = source + nk_tile_windows(b, block, first, apart);
        nk_vec sums[NK_MAX_ROWS][NK_MAX_VECTORS];
        NK_UNROLL for (int r = 0; r < rows; r++)
            NK_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = nk_splat(0.0f);
        nk_fetch_residual(l, o, block, first, c, channels);
        const char *w = weights;
        NK_ROLLED for (int ky = 0; ky < b->window.kernel_h; ky++) {
            NK_ROLLED for (int plane = 0; plane < b->planes * b->depth; plane++) {
                const float *from = corner + nk_run_start(b, ky, 0) + plane * b->staged_w;
                NK_HOLD(from);
                NK_UNROLL for (int kx = 0; kx < b->window.kernel_w; kx++)
                    w = nk_accumulate(sums, rows, vectors, from + kx * b->window.dilation_w, apart, b->weight_type, w);
            }
            NK_ROLLED for (int kx = 0; kx < runs * !b->planes; kx++) {
                const float *from = corner + nk_run_start(b, ky, kx);
                NK_ROLLED for (int passes = run / NK_STEPS_A_PASS; passes > 0; passes--, from += NK_STEPS_A_PASS) {
                    NK_HOLD(from);
                    NK_UNROLL for (int k = 0; k < NK_STEPS_A_PASS; k++) w = nk_accumulate(sums, rows, vectors, from + k, apart, b->weight_type, w);
                    ahead = nk_fetch_ahead(b, ahead);
                }
                NK_UNROLL for (int k = 0; k < run % NK_STEPS_A_PASS; k++) w = nk_accumulate(sums, rows, vectors, from + k, apart, b->weight_type, w);
            }
        }
        nk_conv_finish(l, o, block, first, c, channels, sums);
    }
}

NK_INLINE void nk_conv(const nk_conv_layer *l, const nk_task *task) {
    const nk_blocking *b = &l->blocking;
    const nk_conv_operands o = nk_conv_operands_of(task);
    const ptrdiff_t channel_bytes = nk_size(b->weight_type) * b->window.kernel_h * b->window.kernel_w * b->depth;
    float *const staged = (float *)(void *)task->scratch;

    for (nk_range units = nk_task_units(b, task); units.first < units.last;) {
        const nk_block block = nk_take_block(b, task, &units);
        const char *in = o.in + block.group * b->depth * b->in.channel * nk_size(b->in.type);
        if (b->staged_w) nk_stage(b, in, nk_staged_rows(b, block), staged);
        const float *source = b->staged_w ? staged : (const float *)(const void *)in;

        for (int panel = block.panels.first; panel < block.panels.last; panel++) {
            const char *weights = o.weights + nk_packed_channel(b, block.group, panel) * channel_bytes;
            const int c = nk_panel_channel(b, block.group, panel);
            if (nk_is_narrow(b, panel)) nk_conv_panel(l, o, source, block, weights, c, b->out.c / b->groups % nk_panel_width(b));
            else nk_conv_panel(l, o, source, block, weights, c, nk_panel_width(b));
        }
    }
}

#endif
