/* Layer norm: out = function((in - mean) / sqrt(variance + epsilon) * scale + bias), along rows of adjacent elements.
 * Operands: output, input, and a row each of scales and, if it has them, biases.
 * Rows are taken a vector's worth at a time, so that their sums are gathered into one vector together.
 */
#ifndef NK_NORM_H
#define NK_NORM_H

#include "functions.h"
#include "loops.h"

typedef struct {
    NK_WALK; /* from row to row */
    int size;
    float epsilon;
    int centred; /* else the mean is taken as zero, as in RMS norm */
    nk_type scale_type, bias_type;
    int has_bias;
    nk_function function;
} nk_norm_layer;

/* Lane i of the result is the sum of v[i]. */
NK_INLINE nk_vec nk_sum_each(nk_vec v[NK_LANES]) {
    NK_UNROLL for (int round = 0; round < (NK_LANES > 1) + (NK_LANES > 2) + (NK_LANES > 4) + (NK_LANES > 8); round++) {
        const int half = NK_LANES >> (round + 1);
        NK_UNROLL for (int i = 0; i < half; i++) {
            nk_vec zipped[2];
            nk_zip(v[i], v[i + half], zipped);
            v[i] = nk_add(zipped[0], zipped[1]);
        }
    }
    return v[0];
}

/* For each of `count` rows, the mean of x - centre, or of its square. */
NK_INLINE nk_vec nk_row_means(const nk_norm_layer *l, const char *in, int count, const float *centres, int squared) {
    static const float numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const int rest = l->size % NK_LANES, whole = l->size - rest;
    nk_vec sums[NK_LANES];
    NK_ROLLED for (ptrdiff_t row = 0; row < NK_LANES; row++) {
        const ptrdiff_t start = row * l->loops.run.stride[1];
        const nk_vec centre = nk_splat(centres[row]);
        nk_vec sum = nk_splat(0.0f);
        if (rest && row < count) {
            const nk_vec x = nk_sub(nk_load(l->in_type, in, start + whole, 1, rest), centre);
            sum = nk_if_less(nk_load_floats(numbers), nk_splat((float)rest), squared ? nk_mul(x, x) : x, sum);
        }
        NK_ROLLED for (ptrdiff_t i = 0; i < whole && row < count; i += NK_LANES) {
            const nk_vec x = nk_sub(nk_load(l->in_type, in, start + i, 1, NK_LANES), centre);
            sum = squared ? nk_fma(x, x, sum) : nk_add(sum, x);
        }
        sums[row] = sum;
    }
    return nk_div(nk_sum_each(sums), nk_splat((float)l->size));
}

NK_INLINE void nk_norm(const nk_norm_layer *l, const nk_task *shared) {
    const nk_task task = *shared; /* which a store cannot change */
    const ptrdiff_t *const stride = l->loops.run.stride;
    const int lanes = nk_width(l->size);
    NK_EACH_PIECE(at, &l->loops, &task) {
        NK_ROLLED for (ptrdiff_t first = at.begin; first < at.end; first += NK_LANES) {
            const char *const in = task.operand[1] + (at.offset[1] + first * stride[1]) * nk_size(l->in_type);
            char *const out = task.operand[0] + (at.offset[0] + first * stride[0]) * nk_size(l->out_type);
            const int count = nk_width(at.end - first);
            float means[NK_LANES] = {0}, variances[NK_LANES];
            if (l->centred) nk_store_floats(means, nk_row_means(l, in, count, means, 0));
            nk_store_floats(variances, nk_row_means(l, in, count, means, 1));
            NK_ROLLED for (ptrdiff_t row = 0; row < count; row++) {
                const nk_vec mean = nk_splat(means[row]), factor = nk_splat(1.0f / sqrtf(variances[row] + l->epsilon));
                NK_ROLLED for (ptrdiff_t next = 0; next < l->size; next += NK_LANES) {
                    const ptrdiff_t i = nk_start(next, l->size);
                    const nk_vec scale = nk_load(l->scale_type, task.operand[2], i, 1, lanes);
                    nk_vec x = nk_mul(nk_sub(nk_load(l->in_type, in, row * stride[1] + i, 1, lanes), mean), factor);
                    x = l->has_bias ? nk_fma(x, scale, nk_load(l->bias_type, task.operand[3], i, 1, lanes))
                                    : nk_mul(x, scale);
                    nk_store(l->out_type, out, row * stride[0] + i, 1, lanes, nk_apply(&l->function, x));
                }
            }
        }
    }
}

#endif
