/* Max unpooling into an output that is already zero. Operands: output, values, indices.
 * Indices count through the output in NCHW order; one outside it is passed over. One worker does it all, since
 * the later of two equal indices wins.
 */
#ifndef NK_UNPOOL_H
#define NK_UNPOOL_H

#include "scalar.h"

typedef struct {
    nk_image in, indices, out;
    int images;             /* in the output */
    ptrdiff_t image_stride; /* between them */
} nk_unpool_layer;

NK_INLINE void nk_unpool(const nk_unpool_layer *l, const nk_task *task) {
    char *const out = task->operand[0];
    const char *const in = task->operand[1], *const indices = task->operand[2];
    const uint32_t width = (uint32_t)l->out.w, plane = width * (uint32_t)l->out.h, channels = (uint32_t)l->out.c;
    const ptrdiff_t size = nk_size(l->in.type);
    for (ptrdiff_t y = 0; y < l->in.h; y++) {
        for (ptrdiff_t x = 0; x < l->in.w; x++) {
            for (ptrdiff_t c = 0; c < l->in.c; c++) {
                const ptrdiff_t at = y * l->indices.row + x * l->indices.pixel + c * l->indices.channel;
                const int64_t found = nk_read_integer(l->indices.type, indices, at);
                if (found < 0 || found >= (int64_t)plane * channels * l->images) continue;
                const uint32_t planes = (uint32_t)found / plane, pixel = (uint32_t)found % plane;
                const uint32_t image = l->images == 1 ? 0 : planes / channels;
                const uint32_t row = l->out.row == width * l->out.pixel ? 0 : pixel / width;
                const ptrdiff_t to = image * l->image_stride + (planes - image * channels) * l->out.channel
                                   + row * l->out.row + (pixel - row * width) * l->out.pixel;
                const ptrdiff_t from = y * l->in.row + x * l->in.pixel + c * l->in.channel;
                memcpy(out + to * size, in + from * size, (size_t)size);
            }
        }
    }
}

#endif
