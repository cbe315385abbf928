/* The register tile at the heart of every matrix product of floats. */
#ifndef NK_TILE_H
#define NK_TILE_H

#include "access.h"

NK_INLINE nk_vec nk_add_product(nk_vec sum, nk_vec a, nk_vec b) {
#ifdef NK_IN_PLACE
    NK_IN_PLACE("vfmadd231ps", "v", sum, a, b);
    return sum;
#else
    return nk_fma(a, b, sum);
#endif
}

/* Adds one input channel: each row's value, `apart` from `from`, times one row of packed weights. Returns the next row. */
NK_INLINE const char *nk_accumulate(nk_vec sums[NK_MAX_ROWS][NK_MAX_VECTORS], int rows, int vectors, const float *from,
                                    const ptrdiff_t apart[NK_MAX_ROWS], nk_type weight_type, const char *weights) {
    nk_vec w[NK_MAX_VECTORS];
    NK_UNROLL for (int v = 0; v < vectors; v++) w[v] = nk_load(weight_type, weights, v * NK_LANES, 1, NK_LANES);
    NK_UNROLL for (int v = 0; v < vectors; v++) NK_HOLD_VECTOR(w[v]);
    NK_UNROLL for (int r = 0; r < rows; r++) {
        const nk_vec value = nk_splat(from[apart[r]]);
        /* A value that is used once is best left to the compiler, which can load it within the product. */
        NK_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = vectors == 1 ? nk_fma(value, w[v], sums[r][v]) : nk_add_product(sums[r][v], value, w[v]);
    }
    NK_END_STEP();
    return weights + vectors * NK_LANES * nk_size(weight_type);
}

#endif
