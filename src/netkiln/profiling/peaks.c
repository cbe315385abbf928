/* Loops that keep one core as busy as it can be, written over the same vector layer as the kernels. */
#include NK_VECTOR_HEADER

/* Without vectors, a row of floats gives the compiler the chance to vectorise that it has in the kernels. */
#define WIDTH (NK_LANES == 1 ? 4 : 1)
#define FLOATS (NK_CHAINS * WIDTH * NK_LANES)
#define EACH_SUM \
    NK_UNROLL for (int chain = 0; chain < NK_CHAINS; chain++) \
    NK_UNROLL for (int part = 0; part < WIDTH; part++)
#define PLACE ((chain * WIDTH + part) * NK_LANES)

/* Independent chains of multiply-adds, enough to hide their latency. Returns the operations done. */
int64_t nk_multiply(float *data, int64_t count, int64_t passes) {
    const nk_vec factor = nk_splat(data[count - 1] / 2), term = nk_splat(data[count - 2]);
    nk_vec sums[NK_CHAINS][WIDTH];
    EACH_SUM sums[chain][part] = nk_load_floats(data + PLACE);
    for (int64_t pass = 0; pass < passes; pass++) {
        EACH_SUM sums[chain][part] = nk_fma(sums[chain][part], factor, term);
    }
    EACH_SUM nk_store_floats(data + PLACE, sums[chain][part]);
    return 2 * FLOATS * passes;
}

/* Reads `count` floats, again and again. Returns the bytes read. */
int64_t nk_stream(float *data, int64_t count, int64_t passes) {
    nk_vec sums[NK_CHAINS][WIDTH];
    EACH_SUM sums[chain][part] = nk_splat(0);
    for (int64_t pass = 0; pass < passes; pass++)
        for (const float *from = data; from + FLOATS <= data + count; from += FLOATS) {
            EACH_SUM sums[chain][part] = nk_max(sums[chain][part], nk_load_floats(from + PLACE));
        }
    EACH_SUM nk_store_floats(data + PLACE, sums[chain][part]);
    return count / FLOATS * FLOATS * (int64_t)sizeof(float) * passes;
}
