/* Products of transformed shorts with half the multiplications, for 64-bit Arm cores that add while they multiply.
 *
 * Winograd's inner product (1968) takes x0 w0 + x1 w1 as (x0 + w1)(x1 + w0) - x0 x1 - w0 w1. The last two terms belong
 * to one tile and to one filter, so they are summed once. Planning proves that each x + w fits a short.
 *
 * No input is splatted. A vector of eight channels is rotated instead: after `turn` lanes, lane i holds channel
 * (i + turn) % 8, and is multiplied for filter i % 4. A point's weights are [vector of channels][half][vector of
 * filters][turn within the half]. After the last panel come the filters' terms, as [vector of filters][point].
 */
#ifndef NK_INNER_PRODUCTS_H
#define NK_INNER_PRODUCTS_H

#include "arithmetic.h"

#define nk_integer_halves_products 1

NK_INLINE void nk_turn(int half, const int16_t *from, int16x8_t x[2]) {
    const int16x8_t channels = vld1q_s16(from);
    x[0] = half ? vextq_s16(channels, channels, 2) : channels;
    x[1] = half ? vextq_s16(channels, channels, 3) : vextq_s16(channels, channels, 1);
}

/* The vectors of channels in a product. */
NK_INLINE int nk_inner_depth(const nk_winograd_layer *l) {
    return NK_CEIL_DIV(l->window.kernel_w, l->part_w) * NK_CEIL_DIV(l->window.kernel_h, l->part_h) * l->in.c / 8;
}

/* Each tile's term, as [point][tile] in scratch. */
NK_INLINE void nk_integer_tile_terms(const nk_winograd_layer *l, char *scratch, int groups) {
    const int rows = l->tile.rows;
    NK_ROLLED for (int point = 0; point < l->points_h * l->points_w; point++) {
        const int16_t *from = (const int16_t *)(void *)scratch + (ptrdiff_t)point * l->point_stride * 8;
        nk_ints *to = (nk_ints *)(void *)(scratch + l->terms_at) + point * l->groups * rows;
        NK_ROLLED for (int group = 0; group < groups; group++, to += rows) {
            int32x4_t terms[NK_MAX_ROWS];
            NK_UNROLL for (int r = 0; r < rows; r++) terms[r] = vdupq_n_s32(0);
            NK_ROLLED for (int k = 0; k < nk_inner_depth(l); k++, from += rows * 8) {
                NK_EACH_SUM(rows, 2) {
                    int16x8_t x[2];
                    nk_turn(v, from + r * 8, x);
                    terms[r] = vmlsl_high_s16(vmlsl_s16(terms[r], vget_low_s16(x[0]), vget_low_s16(x[1])), x[0], x[1]);
                }
            }
            NK_UNROLL for (int r = 0; r < rows; r++) to[r] = (nk_ints)terms[r];
        }
    }
}

/* Half of the turns of one vector of channels. The statements are volatile for the reasons in isa/neon/steps.h. */
NK_INLINE void nk_add_inner_products(nk_ints sums[][NK_MAX_VECTORS], int rows, int vectors, int half,
                                     const int16_t *from, const int16_t *weights) {
    int16x8_t w[2 * NK_MAX_VECTORS], x[2], both[2 * NK_MAX_VECTORS];
    nk_turn(half, from, x);
    NK_UNROLL for (int i = 0; i < 2 * vectors; i++) w[i] = vld1q_s16(weights + i * 8);
    NK_UNROLL for (int r = 0; r < rows; r++) {
        NK_UNROLL for (int first = 0; first < vectors; first += 2) {
            const int last = NK_MIN(first + 2, vectors);
            NK_UNROLL for (int i = 2 * first; i < 2 * last; i++)
                __asm__ volatile("add %0.8h, %1.8h, %2.8h" : "=w"(both[i]) : "w"(w[i]), "w"(x[1 - i % 2]));
            if (last == vectors && r + 1 < rows) nk_turn(half, from + (r + 1) * 8, x);
            NK_UNROLL for (int v = first; v < last; v++)
                __asm__ volatile("smlal %0.4s, %1.4h, %2.4h\n\tsmlal2 %0.4s, %1.8h, %2.8h"
                                 : "+w"(sums[r][v]) : "w"(both[2 * v]), "w"(both[2 * v + 1]));
        }
    }
}

/* As winograd.h's `multiply`, for a panel whose filters have these terms. */
NK_INLINE void nk_integer_multiply_halved(const nk_winograd_layer *l, const char *scratch, int groups,
                                          const char *weights, const char *terms, int vectors, nk_ints *products) {
    const int rows = l->tile.rows, points = l->points_h * l->points_w;
    const ptrdiff_t point_bytes = (ptrdiff_t)nk_inner_depth(l) * 4 * vectors * NK_BYTES;
    NK_ROLLED for (int point = 0; point < points; point++, weights += point_bytes) {
        const int16_t *from = (const int16_t *)(const void *)scratch + (ptrdiff_t)point * l->point_stride * 8;
        const nk_words *of_tiles = (const nk_words *)(const void *)(scratch + l->terms_at) + point * l->groups * rows;
        const nk_words *const of_filters = (const nk_words *)(const void *)terms + point;
        uintptr_t ahead = (uintptr_t)weights + (uintptr_t)NK_MAX(point_bytes, 4096);
        NK_ROLLED for (int group = 0; group < groups; group++, of_tiles += rows) {
            const int16_t *w = (const int16_t *)(const void *)weights;
            nk_ints sums[NK_MAX_ROWS][NK_MAX_VECTORS];
            NK_EACH_SUM(rows, vectors) sums[r][v] = (nk_ints)(of_tiles[r] + of_filters[v * points]);
            NK_ROLLED for (int k = 0; k < nk_inner_depth(l); k++, from += rows * 8, ahead += (uintptr_t)l->prefetch) {
                NK_UNROLL for (int half = 0; half < 2; half++, w += 2 * vectors * 8) {
                    /* The compiler would keep each row's channels for the second half, and has no room. */
                    __asm__("" : "+r"(from));
                    nk_add_inner_products(sums, rows, vectors, half, from, w);
                }
                NK_UNROLL for (int line = 0; line < l->prefetch; line += 64) NK_PREFETCH(ahead + (uintptr_t)line);
            }
            nk_ints *const to = products + (ptrdiff_t)group * rows * l->tile.vectors * (points + 1) + point;
            NK_EACH_SUM(rows, vectors) to[(r * l->tile.vectors + v) * (points + 1)] = sums[r][v];
        }
    }
}

#endif
