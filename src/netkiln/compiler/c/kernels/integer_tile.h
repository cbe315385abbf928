/* The register tile of integer products: `rows` pixels by `vectors` vectors of output channels. */
#ifndef NK_INTEGER_TILE_H
#define NK_INTEGER_TILE_H

#include "rescale.h"

/* Adds NK_DEPTH input channels: each row's units, `apart` from `from`, times packed int8 weights. Returns the next weights. */
NK_INLINE const char *nk_accumulate_units(nk_ints sums[NK_MAX_ROWS][NK_MAX_VECTORS], int rows, int vectors,
                                          const char *from, const ptrdiff_t apart[NK_MAX_ROWS], const char *weights) {
    nk_weights w[NK_MAX_VECTORS];
    NK_UNROLL for (int v = 0; v < vectors; v++) w[v] = nk_load_weights((const int8_t *)weights + v * NK_LANES * NK_DEPTH);
    NK_UNROLL for (int v = 0; v < vectors; v++) NK_HOLD_VECTOR(w[v]);
    NK_UNROLL for (int r = 0; r < rows; r++) {
        const nk_pixel pixel = nk_load_pixel((const nk_unit *)(const void *)from + apart[r]);
        NK_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = nk_dot(sums[r][v], pixel, w[v]);
    }
    NK_END_STEP();
    return weights + vectors * NK_LANES * NK_DEPTH;
}

/* The same for two input channels, where both sides are shorts. */
NK_INLINE const char *nk_accumulate_shorts(nk_ints sums[NK_MAX_ROWS][NK_MAX_VECTORS], int rows, int vectors,
                                           const char *from, const ptrdiff_t apart[NK_MAX_ROWS], const char *weights) {
    nk_shorts w[NK_MAX_VECTORS];
    NK_UNROLL for (int v = 0; v < vectors; v++) memcpy(&w[v], weights + v * NK_BYTES, NK_BYTES);
    NK_UNROLL for (int v = 0; v < vectors; v++) NK_HOLD_VECTOR(w[v]);
    NK_UNROLL for (int r = 0; r < rows; r++) {
        const nk_pair pair = nk_load_pair((const int16_t *)(const void *)from + apart[r]);
        NK_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = nk_dot_pair(sums[r][v], pair, w[v]);
    }
    NK_END_STEP();
    return weights + vectors * NK_BYTES;
}

#endif
