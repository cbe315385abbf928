/* Reads an image at the places that a grid gives, from -1 to 1. Operands: output, input, grid, which are the walkers.
 * The run is the channels, in one piece. No coordinate, whatever its value, leads outside the image.
 */
#ifndef NK_GRID_SAMPLE_H
#define NK_GRID_SAMPLE_H

#include "access.h"
#include "loops.h"

typedef enum { NK_ZEROS, NK_BORDER, NK_REFLECTION } nk_padding;

typedef struct {
    NK_WALK;
    nk_type grid_type;
    ptrdiff_t grid_step; /* from a place's x to its y */
    nk_image in;
    int taps; /* along each axis: 1 is the nearest, 2 linear and 4 cubic */
    nk_padding padding;
    int aligned; /* -1 and 1 are the centres of the outer pixels, and not their edges */
} nk_grid_sample_layer;

/* Along one axis. An index of -1 stands for a zero. */
typedef struct {
    int index[4];
    float weight[4];
} nk_grid_taps;

/* Keys' kernel with a = -0.75, at a distance of up to 1, or from 1 to 2. */
NK_INLINE float nk_cubic(float d, int far) {
    return far ? ((-0.75f * d + 3.75f) * d - 6.0f) * d + 3.0f : (1.25f * d - 2.25f) * d * d + 1.0f;
}

NK_INLINE int nk_padded_index(const nk_grid_sample_layer *l, int index, int size) {
    if (index >= 0 && index < size) return index;
    if (l->padding == NK_ZEROS) return -1;
    if (l->padding == NK_BORDER || size == 1) return index < 0 ? 0 : size - 1;
    const unsigned edge = !l->aligned, period = 2 * ((unsigned)size - 1 + edge);
    const unsigned phase = (index < 0 ? (unsigned)-index - edge : (unsigned)index) % period;
    return (int)(phase < (unsigned)size ? phase : period - edge - phase);
}

/* A coordinate of NaN gives NaN, so that the fault is seen. */
NK_INLINE nk_grid_taps nk_taps_at(const nk_grid_sample_layer *l, float unit, int size) {
    const float place = l->aligned ? (unit + 1) / 2 * (float)(size - 1) : ((unit + 1) * (float)size - 1) / 2;
    const float bounded = place > -0x1p30f ? NK_MIN(place, 0x1p30f) : -0x1p30f;
    const int below = (int)bounded - (bounded < (float)(int)bounded);
    const float rest = bounded - (float)below;
    const int first = l->taps == 1 ? (int)nearbyintf(bounded) : below + 1 - l->taps / 2;
    nk_grid_taps taps = {{0}, {0}};
    NK_UNROLL for (int tap = 0; tap < l->taps; tap++) {
        const float distance = fabsf(rest - (float)(tap + 1 - l->taps / 2));
        const float weight = l->taps == 1 ? 1 : l->taps == 2 ? 1 - distance : nk_cubic(distance, tap % 3 == 0);
        taps.index[tap] = isnan(place) ? 0 : nk_padded_index(l, first + tap, size);
        taps.weight[tap] = isnan(place) ? place : weight;
    }
    return taps;
}

NK_INLINE void nk_grid_sample(const nk_grid_sample_layer *l, const nk_task *task) {
    char *const out = task->operand[0];
    const char *const in = task->operand[1], *const grid = task->operand[2];
    const ptrdiff_t *const stride = l->loops.run.stride;
    const int lanes = nk_width(l->in.c);
    NK_EACH_PIECE(at, &l->loops, task) {
        const nk_grid_taps x = nk_taps_at(l, nk_read(l->grid_type, grid, at.offset[2]), l->in.w);
        const nk_grid_taps y = nk_taps_at(l, nk_read(l->grid_type, grid, at.offset[2] + l->grid_step), l->in.h);
        NK_ROLLED for (ptrdiff_t next = 0; next < l->in.c; next += NK_LANES) {
            const ptrdiff_t c = nk_start(next, l->in.c);
            nk_vec sum = nk_splat(0.0f);
            NK_UNROLL_TWICE for (int i = 0; i < l->taps; i++) {
                nk_vec row = nk_splat(0.0f);
                NK_UNROLL for (int j = 0; j < l->taps; j++) {
                    const ptrdiff_t from = at.offset[1] + y.index[i] * l->in.row + x.index[j] * l->in.pixel;
                    nk_vec v = nk_splat(0.0f);
                    if (l->padding != NK_ZEROS || (y.index[i] | x.index[j]) >= 0)
                        v = nk_load(l->in_type, in, from + c * stride[1], stride[1], lanes);
                    row = nk_fma(v, nk_splat(x.weight[j]), row);
                }
                sum = nk_fma(row, nk_splat(y.weight[i]), sum);
            }
            nk_store(l->out_type, out, at.offset[0] + c * stride[0], stride[0], lanes, sum);
        }
    }
}

#endif
