/* Direct convolution of integers, and with a 1x1 window any matrix product. blocks.h has the layout; each run of
 * weights is filled up with zeros to a whole number of steps. Operands: output, input, weights, table of rescale.h.
 * For int8 weights, the biases already take the input's zero point away.
 */
#ifndef NK_INTEGER_CONV_H
#define NK_INTEGER_CONV_H

#include "integer_stage.h"
#include "integer_tile.h"

typedef struct {
    nk_blocking blocking;
    nk_rescaling rescaling;
    int zero; /* of the input */
    /* With 4-bit weights: where in scratch a panel is unpacked. Byte i holds weight i low, and weight i + half high. */
    int nibbles, unpacked_at;
} nk_integer_conv_layer;

NK_INLINE int nk_step_depth(const nk_blocking *b) { return b->weight_type == NK_INT16 ? 2 : NK_DEPTH; }

NK_INLINE ptrdiff_t nk_filter_bytes(const nk_blocking *b) {
    return nk_size(b->weight_type) * b->window.kernel_h * nk_runs(b) * NK_CEIL_DIV(nk_run(b), nk_step_depth(b)) * nk_step_depth(b);
}

NK_INLINE void nk_unpack_nibbles(uint8_t *restrict to, const uint8_t *restrict from, ptrdiff_t half) {
    const ptrdiff_t whole = half - half % NK_BYTES;
    for (ptrdiff_t i = 0; i < whole; i += NK_BYTES) {
        /* Multiplying a nibble's sign bit by 30 copies it into the four bits above. */
        const nk_words low = (nk_words)nk_load_ints(from + i) & 0x0f0f0f0fu, high = (nk_words)nk_load_ints(from + i) >> 4 & 0x0f0f0f0fu;
        nk_store_ints(to + i, (nk_ints)(low | (low & 0x08080808u) * 30u));
        nk_store_ints(to + half + i, (nk_ints)(high | (high & 0x08080808u) * 30u));
    }
    for (ptrdiff_t i = whole; i < half; i++) {
        to[i] = (uint8_t)(((from[i] & 15) ^ 8) - 8);
        to[half + i] = (uint8_t)(((from[i] >> 4) ^ 8) - 8);
    }
}

NK_INLINE const char *nk_integer_step(const nk_blocking *b, nk_ints sums[NK_MAX_ROWS][NK_MAX_VECTORS], int vectors, const char *from,
                                      const ptrdiff_t apart[NK_MAX_ROWS], const char *weights) {
    if (b->weight_type == NK_INT16) return nk_accumulate_shorts(sums, b->tile.rows, vectors, from, apart, weights);
    return nk_accumulate_units(sums, b->tile.rows, vectors, from, apart, weights);
}

/* Computes `channels` channels from `c` for a block's pixels. */
NK_INLINE void nk_integer_panel(const nk_integer_conv_layer *l, const nk_task *task, const char *source, nk_block block,
                                const char *weights, int c, int channels) {
    const nk_blocking *b = &l->blocking;
    const int rows = b->tile.rows, vectors = NK_CEIL_DIV(channels, NK_LANES), runs = nk_runs(b);
    const int steps = NK_CEIL_DIV(nk_run(b), nk_step_depth(b)), step_bytes = nk_step_depth(b) * (int)nk_unit_size(b);
    const int32_t *const table = (const int32_t *)(void *)task->operand[3];
    uint8_t *const out = (uint8_t *)task->operand[0] + c;
    uintptr_t ahead = (uintptr_t)weights + (uintptr_t)nk_filter_bytes(b) * vectors * NK_LANES;
    if (l->nibbles) {
        uint8_t *const unpacked = (uint8_t *)task->scratch + l->unpacked_at;
        nk_unpack_nibbles(unpacked, (const uint8_t *)weights, NK_CEIL_DIV(nk_filter_bytes(b) * vectors * NK_LANES, 2));
        weights = (const char *)unpacked;
    }

    NK_ROLLED for (unsigned first = block.begin; first < block.end; first += (unsigned)rows) {
        ptrdiff_t apart[NK_MAX_ROWS];
        const char *const corner = source + nk_tile_windows(b, block, first, apart) * nk_unit_size(b);
        nk_ints sums[NK_MAX_ROWS][NK_MAX_VECTORS];
        NK_UNROLL for (int r = 0; r < rows; r++)
            NK_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = nk_load_ints(table + c + v * NK_LANES);
        const char *w = weights;
        NK_ROLLED for (int ky = 0; ky < b->window.kernel_h; ky++) {
            NK_ROLLED for (int kx = 0; kx < runs; kx++) {
                const char *from = corner + nk_run_start(b, ky, kx) * nk_unit_size(b);
                NK_ROLLED for (int passes = steps / NK_STEPS_A_PASS; passes > 0; passes--, from += NK_STEPS_A_PASS * step_bytes) {
                    NK_HOLD(from);
                    NK_UNROLL for (int k = 0; k < NK_STEPS_A_PASS; k++) w = nk_integer_step(b, sums, vectors, from + k * step_bytes, apart, w);
                    ahead = nk_fetch_ahead(b, ahead);
                }
                NK_UNROLL for (int k = 0; k < steps % NK_STEPS_A_PASS; k++) w = nk_integer_step(b, sums, vectors, from + k * step_bytes, apart, w);
            }
        }
        nk_factors factors[NK_MAX_VECTORS];
        uint8_t *to[NK_MAX_ROWS];
        NK_UNROLL for (int v = 0; v < vectors; v++) factors[v] = nk_channel_factors(&l->rescaling, table, c + v * NK_LANES);
        const ptrdiff_t distance = nk_tile_direction(b).y * b->out.row + nk_tile_direction(b).x * b->out.pixel;
        NK_UNROLL for (int r = 0; r < rows; r++) {
            const nk_point at = nk_tile_pixel(b, block, first, r);
            to[r] = r && nk_is_regular(b) ? to[0] + r * distance : out + at.y * b->out.row + at.x * b->out.pixel;
            if (!r) NK_HOLD(to[0]);
        }
        nk_finish_sums(&l->rescaling, factors, sums, rows, channels, to, distance == channels);
    }
}

NK_INLINE void nk_integer_conv(const nk_integer_conv_layer *l, const nk_task *task) {
    const nk_blocking *b = &l->blocking;
    /* Packed nibbles start each panel, and each group, on a whole byte. */
    const ptrdiff_t panel_bytes = NK_CEIL_DIV(nk_filter_bytes(b) * nk_panel_width(b), 1 + l->nibbles);
    const ptrdiff_t last_bytes = NK_CEIL_DIV(nk_filter_bytes(b) * (nk_packed_channel(b, 1, 0) - nk_packed_channel(b, 0, nk_panels(b) - 1)), 1 + l->nibbles);

    for (nk_range units = nk_task_units(b, task); units.first < units.last;) {
        const nk_block block = nk_take_block(b, task, &units);
        const char *in = task->operand[1] + block.group * (b->in.c / b->groups) * b->in.channel;
        if (b->staged_w) nk_stage_integers(b, l->zero, (const uint8_t *)in, nk_staged_rows(b, block), task->scratch);
        const char *source = b->staged_w ? task->scratch : in;

        for (int panel = block.panels.first; panel < block.panels.last; panel++) {
            const char *weights = task->operand[2] + block.group * ((nk_panels(b) - 1) * panel_bytes + last_bytes) + panel * panel_bytes;
            const int c = nk_panel_channel(b, block.group, panel);
            if (nk_is_narrow(b, panel)) nk_integer_panel(l, task, source, block, weights, c, b->out.c / b->groups % nk_panel_width(b));
            else nk_integer_panel(l, task, source, block, weights, c, nk_panel_width(b));
        }
    }
}

#endif
