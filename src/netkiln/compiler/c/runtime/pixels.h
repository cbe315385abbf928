/* From pixels in a camera's format to a network's input tensor: fit, resize, order the channels, normalise. */
#ifndef NK_PIXELS_H
#define NK_PIXELS_H

#include "libc.h"

/* Resizing is compiled once for each pixel format, so that its inner loop holds no choice. */
#if defined(__GNUC__) && defined(__OPTIMIZE__)
#define NK_PER_FORMAT static inline __attribute__((always_inline))
#define NK_UNROLLED _Pragma("GCC unroll 3")
#else
#define NK_PER_FORMAT static inline
#define NK_UNROLLED
#endif

enum { NK_PIXEL_RGB, NK_PIXEL_BGR, NK_PIXEL_GRAY, NK_PIXEL_RGB565, NK_PIXEL_YUYV };
enum { NK_FIT_STRETCH, NK_FIT_LETTERBOX, NK_FIT_CROP, NK_FIT_STRETCH_CROP };
enum { NK_FILTER_LINEAR, NK_FILTER_DARKNET, NK_FILTER_AREA };
/* The largest width and height; products of sizes then fit the integers that hold them. */
enum { NK_LARGEST_SIDE = 1 << 15 };
/* OpenCV's bilinear weights have 11 fractional bits. */
enum { NK_LINEAR_ONE = 1 << 11 };

typedef struct {
    const uint8_t *pixels;
    int width, height;
    ptrdiff_t stride;
    int format;
} nk_image;

typedef struct {
    int width, height, channels;
    int bgr, fit, filter, centered;
    double crop_fraction;
    float pad_value;
    float mean[3], scale[3]; /* in the network's channel order; scale is 1 / std */
} nk_preprocessing;

/* Of `source` pixels, `length` from `start` are resized to `scaled` and put at `offset` in an input of `size`.
 * The input shows the photo from `first` to `stop`. Boxes are mapped back with `box_offset`. */
typedef struct {
    int source, start, length, scaled, offset, size, first, stop;
    float box_offset;
} nk_axis;

typedef struct {
    nk_axis x, y;
} nk_placement;

/* The source pixels behind one input pixel. Bilinear filters read `low` and `high`; `area` also reads all between. */
typedef struct {
    int32_t low, high;
    float low_weight, high_weight;
} nk_tap;

/* For each column: a tap, and three channels in each of two rows. */
#define NK_RESIZE_SCRATCH_BYTES(width) ((size_t)(width) * (sizeof(nk_tap) + 6 * sizeof(float)))

static inline int nk_clamp(int value, int lowest, int highest) {
    return value < lowest ? lowest : value > highest ? highest : value;
}

/* Checks an image, and replaces a stride of 0 with that of packed rows. Returns 0 if it cannot be read. */
static inline int nk_check_image(nk_image *image) {
    static const int pixel_bytes[] = {3, 3, 1, 2, 2};
    if (!image->pixels || image->format < NK_PIXEL_RGB || image->format > NK_PIXEL_YUYV) return 0;
    if (image->width < 1 || image->width > NK_LARGEST_SIDE) return 0;
    if (image->height < 1 || image->height > NK_LARGEST_SIDE) return 0;
    if (image->format == NK_PIXEL_YUYV && image->width % 2) return 0;
    const ptrdiff_t packed = (ptrdiff_t)image->width * pixel_bytes[image->format];
    if (image->stride == 0) image->stride = packed;
    return image->stride >= packed || image->stride <= -packed;
}

static inline float nk_in_source(float input_pixel, const nk_axis *axis) {
    return (float)axis->start + (input_pixel - axis->box_offset) * ((float)axis->length / (float)axis->scaled);
}

static inline nk_axis nk_place_axis(const nk_preprocessing *how, int source, int size, int other_source,
                                    int other_size) {
    const int darknet = how->filter == NK_FILTER_DARKNET;
    /* This axis's length when the other one fills the input exactly. */
    const double in_proportion = (double)source * other_size / other_source;
    nk_axis axis = {source, 0, source, size, 0, size, 0, 0, 0.0f};
    if (how->fit == NK_FIT_LETTERBOX) {
        /* Darknet and YOLOX round down; Ultralytics rounds to the nearest. */
        axis.scaled = nk_clamp((int)(how->centered && !darknet ? rint(in_proportion) : in_proportion), 1, size);
        const float margin = how->centered ? 0.5f * (float)(size - axis.scaled) : 0.0f;
        axis.offset = (int)margin;
        axis.box_offset = darknet ? margin : (float)axis.offset;
    } else if (how->fit == NK_FIT_CROP && darknet && how->crop_fraction == 1.0) {
        /* Darknet resizes first and crops afterwards. */
        axis.scaled = in_proportion > size ? (int)in_proportion : size;
        axis.offset = -((axis.scaled - size) / 2);
        axis.box_offset = (float)axis.offset;
    } else if (how->fit == NK_FIT_CROP || how->fit == NK_FIT_STRETCH_CROP) {
        const double whole = how->fit == NK_FIT_CROP ? fmin(source, (double)other_source * size / other_size) : source;
        axis.length = nk_clamp((int)rint(whole * how->crop_fraction), 1, source);
        axis.start = (source - axis.length) / 2;
    }
    axis.first = nk_clamp(axis.offset, 0, size);
    axis.stop = nk_clamp(axis.offset + axis.scaled, 0, size);
    return axis;
}

/* Source pixels per input pixel. */
static inline double nk_tap_step(const nk_axis *axis, int filter) {
    if (filter == NK_FILTER_DARKNET) return (axis->length - 1.0) / (axis->scaled > 1 ? axis->scaled - 1 : 1);
    return (double)axis->length / axis->scaled;
}

static inline nk_tap nk_make_tap(const nk_axis *axis, int filter, double step, int input_pixel) {
    const int index = input_pixel - axis->offset, last = axis->length - 1;
    nk_tap tap;
    if (filter == NK_FILTER_AREA) {
        const double begin = index * step, end = begin + step;
        tap.low = nk_clamp((int)begin, 0, last);
        tap.high = nk_clamp((int)end, 0, last);
        tap.low_weight = (float)(tap.high > tap.low ? tap.low + 1 - begin : step);
        tap.high_weight = (float)(tap.high > tap.low ? end - tap.high : 0.0);
    } else {
        const double position = filter == NK_FILTER_DARKNET ? index * step : (float)((index + 0.5) * step - 0.5);
        const int before = (int)(position + 1.0) - 1;
        tap.low = nk_clamp(before, 0, last);
        tap.high = nk_clamp(before + 1, 0, last);
        tap.high_weight = (float)(position - before);
        if (filter == NK_FILTER_LINEAR) tap.high_weight = rintf(tap.high_weight * NK_LINEAR_ONE);
        tap.low_weight = (filter == NK_FILTER_LINEAR ? NK_LINEAR_ONE : 1) - tap.high_weight;
        /* A pixel that counts for nothing is not read. */
        if (tap.high_weight == 0.0f) tap.high = tap.low;
    }
    tap.low += axis->start;
    tap.high += axis->start;
    return tap;
}

/* One pixel as red, green and blue; for a network of one channel, as its brightness in the first of them. */
NK_PER_FORMAT void nk_read_pixel(const uint8_t *row, int x, int format, int channels, int rgb[3]) {
    if (format == NK_PIXEL_GRAY) {
        rgb[0] = rgb[1] = rgb[2] = row[x];
        return;
    }
    if (format == NK_PIXEL_RGB565) {
        const int packed = row[2 * x] | row[2 * x + 1] << 8;
        const int red = packed >> 11, green = packed >> 5 & 63, blue = packed & 31;
        /* Repeating the top bits makes full intensity 255. */
        rgb[0] = red << 3 | red >> 2;
        rgb[1] = green << 2 | green >> 4;
        rgb[2] = blue << 3 | blue >> 2;
    } else if (format == NK_PIXEL_YUYV) {
        /* ITU-R BT.601 with luma from 16 to 235, in 16 fractional bits. */
        const uint8_t *pair = row + 2 * (x & ~1);
        const int32_t luma = 76284 * (row[2 * x] > 16 ? row[2 * x] - 16 : 0) + (1 << 15);
        const int32_t u = pair[1] - 128, v = pair[3] - 128;
        rgb[0] = nk_clamp(luma + 104595 * v, 0, 255 << 16) >> 16;
        rgb[1] = nk_clamp(luma - 25625 * u - 53281 * v, 0, 255 << 16) >> 16;
        rgb[2] = nk_clamp(luma + 132252 * u, 0, 255 << 16) >> 16;
    } else {
        rgb[0] = row[3 * x + (format == NK_PIXEL_BGR ? 2 : 0)];
        rgb[1] = row[3 * x + 1];
        rgb[2] = row[3 * x + (format == NK_PIXEL_BGR ? 0 : 2)];
    }
    /* BT.601's weights in 15 fractional bits. */
    if (channels == 1) rgb[0] = (9798 * rgb[0] + 19235 * rgb[1] + 3735 * rgb[2] + (1 << 14)) >> 15;
}

NK_PER_FORMAT void nk_resize_row_as(const nk_preprocessing *how, int format, const uint8_t *restrict row,
                                    const nk_tap *restrict taps, int count, void *restrict planes) {
    const int channels = how->channels == 1 ? 1 : 3;
    for (int i = 0; i < count; i++) {
        const nk_tap tap = taps[i];
        int low[3], high[3], between[3] = {0, 0, 0};
        nk_read_pixel(row, tap.low, format, channels, low);
        if (how->filter == NK_FILTER_LINEAR && tap.high == tap.low) {
            NK_UNROLLED for (int c = 0; c < channels; c++) {
                ((int16_t *)planes)[c * count + i] = (int16_t)(low[c] * (NK_LINEAR_ONE >> 4));
            }
            continue;
        }
        nk_read_pixel(row, tap.high, format, channels, high);
        for (int x = tap.low + 1; how->filter == NK_FILTER_AREA && x < tap.high; x++) {
            int rgb[3];
            nk_read_pixel(row, x, format, channels, rgb);
            NK_UNROLLED for (int c = 0; c < 3; c++) between[c] += rgb[c];
        }
        NK_UNROLLED for (int c = 0; c < channels; c++) {
            if (how->filter == NK_FILTER_LINEAR) {
                const int32_t sum = low[c] * NK_LINEAR_ONE + (high[c] - low[c]) * (int32_t)tap.high_weight;
                ((int16_t *)planes)[c * count + i] = (int16_t)(sum >> 4);
                continue;
            }
            const float ends = (float)low[c] * tap.low_weight + (float)high[c] * tap.high_weight;
            ((float *)planes)[c * count + i] = how->filter == NK_FILTER_AREA ? ends + (float)between[c] : ends;
        }
    }
}

/* Resizes source row `y` along its length, into one run of `count` values for each channel: int16_t for the
 * linear filter, and otherwise float. */
static inline void nk_resize_row(const nk_preprocessing *how, const nk_image *image, int y, const nk_tap *taps,
                                 int count, void *planes) {
    const uint8_t *row = image->pixels + y * image->stride;
    switch (image->format) {
    case NK_PIXEL_RGB: nk_resize_row_as(how, NK_PIXEL_RGB, row, taps, count, planes); break;
    case NK_PIXEL_BGR: nk_resize_row_as(how, NK_PIXEL_BGR, row, taps, count, planes); break;
    case NK_PIXEL_GRAY: nk_resize_row_as(how, NK_PIXEL_GRAY, row, taps, count, planes); break;
    case NK_PIXEL_RGB565: nk_resize_row_as(how, NK_PIXEL_RGB565, row, taps, count, planes); break;
    default: nk_resize_row_as(how, NK_PIXEL_YUYV, row, taps, count, planes); break;
    }
}

/* Blends `count` values from `first` in two resized rows into a normalised row of a channel. `per_area` is 1 / the
 * source pixels in an area. */
NK_PER_FORMAT void nk_blend_rows(const nk_preprocessing *how, int channel, nk_tap tap, float per_area,
                                 const void *restrict low, const void *restrict high, int first, int count,
                                 float *restrict out) {
    const float mean = how->mean[channel], scale = how->scale[channel];
    if (how->filter == NK_FILTER_LINEAR) {
        /* OpenCV's 8-bit resize drops bits at these very places, and networks were trained on what it gives. */
        const int16_t low_weight = (int16_t)tap.low_weight, high_weight = (int16_t)tap.high_weight;
        for (int i = 0; i < count; i++) {
            const int16_t upper = (int16_t)((int32_t)low_weight * ((const int16_t *)low)[first + i] >> 16);
            const int16_t lower = (int16_t)((int32_t)high_weight * ((const int16_t *)high)[first + i] >> 16);
            out[i] = ((float)((int16_t)(upper + lower + 2) >> 2) - mean) * scale;
        }
        return;
    }
    const float *upper = (const float *)low + first, *lower = (const float *)high + first;
    for (int i = 0; i < count; i++) {
        const float value = upper[i] * tap.low_weight + lower[i] * tap.high_weight;
        out[i] = ((how->filter == NK_FILTER_AREA ? (float)(int32_t)(value * per_area + 0.5f) : value) - mean) * scale;
    }
}

/* At -O2, gcc uses vectors only for a count that it knows to be a multiple of theirs. */
static inline int nk_whole_vectors(int count) { return count & ~7; }

static inline void nk_fill_floats(float *values, int count, float value) {
    const int most = nk_whole_vectors(count);
    for (int i = 0; i < most; i++) values[i] = value;
    for (int i = most; i < count; i++) values[i] = value;
}

static inline void nk_fill_margins(const nk_preprocessing *how, const nk_placement *at, float *tensor) {
    for (int channel = 0; channel < how->channels; channel++) {
        const float value = (how->pad_value - how->mean[channel]) * how->scale[channel];
        for (int y = 0; y < how->height; y++, tensor += how->width) {
            const int shown = y >= at->y.first && y < at->y.stop;
            nk_fill_floats(tensor, shown ? at->x.first : at->x.stop, value);
            nk_fill_floats(tensor + at->x.stop, how->width - at->x.stop, value);
        }
    }
}

/* Fills the CHW `tensor` from a checked image, and returns where the image lies in it. */
static inline nk_placement nk_preprocess(const nk_preprocessing *how, const nk_image *image, void *scratch,
                                         float *tensor) {
    const nk_placement at = {nk_place_axis(how, image->width, how->width, image->height, how->height),
                             nk_place_axis(how, image->height, how->height, image->width, how->width)};
    const int count = at.x.stop - at.x.first, values = count * how->channels;
    const double step_x = nk_tap_step(&at.x, how->filter), step_y = nk_tap_step(&at.y, how->filter);
    const float per_area = how->filter == NK_FILTER_AREA ? (float)(1.0 / (step_x * step_y)) : 1.0f;
    nk_tap *taps = (nk_tap *)scratch;
    float *low = (float *)(taps + count), *high = low + values;
    int low_row = -1, high_row = -1; /* the source rows that `low` and `high` hold, which the next row may reuse */

    for (int i = 0; i < count; i++) taps[i] = nk_make_tap(&at.x, how->filter, step_x, at.x.first + i);
    if (how->fit == NK_FIT_LETTERBOX) nk_fill_margins(how, &at, tensor);
    for (int y = at.y.first; y < at.y.stop; y++) {
        nk_tap tap = nk_make_tap(&at.y, how->filter, step_y, y);
        if (tap.low != low_row && tap.low == high_row) {
            float *spare = low;
            low = high;
            high = spare;
            high_row = -1;
        } else if (tap.low != low_row) {
            nk_resize_row(how, image, tap.low, taps, count, low);
        }
        low_row = tap.low;
        /* The rows inside an area gather in `low`. */
        for (int row = tap.low + 1; row < tap.high; row++) {
            nk_resize_row(how, image, row, taps, count, high);
            for (int i = 0; i < values; i++) low[i] = low[i] * tap.low_weight + high[i];
            tap.low_weight = 1.0f;
            low_row = high_row = -1;
        }
        const float *second = tap.high == low_row ? low : high;
        if (second == high && tap.high != high_row) nk_resize_row(how, image, high_row = tap.high, taps, count, high);
        for (int channel = 0; channel < how->channels; channel++) {
            const int from = (how->bgr ? 2 - channel : channel) * count;
            float *out = tensor + ((size_t)channel * (size_t)how->height + (size_t)y) * (size_t)how->width + at.x.first;
            const int most = nk_whole_vectors(count);
            nk_blend_rows(how, channel, tap, per_area, low, second, from, most, out);
            nk_blend_rows(how, channel, tap, per_area, low, second, from + most, count - most, out + most);
        }
    }
    return at;
}

#endif
