/* Reads PPM and PGM images (P2, P3, P5, P6; 8 or 16 bits) and writes them. For the demo: the library has no files. */
#ifndef NK_PPM_H
#define NK_PPM_H

#include <ctype.h>
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PPM_LARGEST_SIDE = 1 << 15, PPM_LARGEST_VALUE = 65535 };
#define PPM_ENDS_EARLY "it ends before its last pixel"

typedef struct {
    uint8_t *pixels; /* packed rows, from malloc */
    int width, height, channels;
} ppm_image;

/* The next character, with a comment read as the line end that closes it. */
static inline int ppm_next(FILE *file) {
    int c = getc(file);
    if (c == '#') {
        while (c != '\n' && c != '\r' && c != EOF) c = getc(file);
    }
    return c;
}

/* The next decimal number, or -1. `end` is set to the one white-space character that is read after it. */
static inline long ppm_number(FILE *file, int *end) {
    long value = -1;
    int c = ppm_next(file);
    while (isspace(c)) c = ppm_next(file);
    for (; isdigit(c) && value <= PPM_LARGEST_VALUE; c = ppm_next(file)) value = (value < 0 ? 0 : 10 * value) + c - '0';
    *end = c;
    return isspace(c) || c == EOF ? value : -1;
}

/* UINT64_MAX where the file cannot tell, as a pipe cannot. */
static inline uint64_t ppm_bytes_left(FILE *file) {
    const long start = ftell(file);
    if (start < 0 || fseek(file, 0, SEEK_END) != 0) return UINT64_MAX;
    const long end = ftell(file);
    fseek(file, start, SEEK_SET);
    return end < start ? UINT64_MAX : (uint64_t)(end - start);
}

static inline const char *ppm_read_samples(FILE *file, int text, long largest, uint8_t *samples, size_t count) {
    if (!text && largest == 255) return fread(samples, 1, count, file) == count ? NULL : PPM_ENDS_EARLY;
    for (size_t i = 0; i < count; i++) {
        int end;
        long value = text ? ppm_number(file, &end) : getc(file);
        if (!text && largest > 255 && value >= 0) {
            const int low = getc(file);
            value = low < 0 ? -1 : 256 * value + low;
        }
        if (value < 0) return feof(file) ? PPM_ENDS_EARLY : "a pixel is not a number";
        if (value > largest) return "a pixel is above the header's largest value";
        samples[i] = (uint8_t)((255 * value + largest / 2) / largest);
    }
    return NULL;
}

static inline const char *ppm_read_from(FILE *file, ppm_image *image) {
    int letter = getc(file);
    /* An editor may have put a byte-order mark before a text image. */
    if (letter == 0xef && getc(file) == 0xbb && getc(file) == 0xbf) letter = getc(file);
    const int kind = getc(file);
    if (ferror(file)) return strerror(errno);
    if (letter != 'P' || (kind != '2' && kind != '3' && kind != '5' && kind != '6')) {
        return "it is not a PPM or PGM image; convert it, as with `ffmpeg -i photo.jpg photo.ppm`";
    }
    int end;
    const long width = ppm_number(file, &end), height = ppm_number(file, &end), largest = ppm_number(file, &end);
    if (width < 1 || height < 1 || largest < 1 || largest > PPM_LARGEST_VALUE) return "its header is damaged";
    if (width > PPM_LARGEST_SIDE || height > PPM_LARGEST_SIDE) return "it is more than 32768 pixels wide or high";
    image->width = (int)width;
    image->height = (int)height;
    image->channels = kind == '3' || kind == '6' ? 3 : 1;
    const size_t count = (size_t)width * (size_t)height * (size_t)image->channels;
    const int text = kind < '5';
    const uint64_t left = ppm_bytes_left(file), least = (uint64_t)count * (!text && largest > 255 ? 2u : 1u);
    if (left < least) return PPM_ENDS_EARLY;
    /* After a header that ends in CR, a LF is part of it only if the file has a byte to spare. */
    if (end == '\r' && left > least && (end = getc(file)) != '\n') ungetc(end, file);
    image->pixels = (uint8_t *)malloc(count);
    if (!image->pixels) return "there is not enough memory for it";
    return ppm_read_samples(file, text, largest, image->pixels, count);
}

/* Returns NULL, or what is wrong. In both cases the caller frees `image->pixels`. */
static inline const char *ppm_read(const char *path, ppm_image *image) {
    image->pixels = NULL;
    FILE *file = fopen(path, "rb");
    if (!file) return strerror(errno);
    const char *problem = ppm_read_from(file, image);
    fclose(file);
    return problem;
}

/* Writes 1 or 3 channels of 1 or 2 bytes, the high byte first. Returns NULL, or what is wrong.
 * A comment names the `kind` of image, and only a file that starts with that comment is ever replaced. */
static inline const char *ppm_write(const char *path, const char *kind, const uint8_t *pixels, int width, int height,
                                    int channels, int bytes) {
    const size_t count = (size_t)width * (size_t)height * (size_t)(channels * bytes);
    char opening[40], found[sizeof opening] = "";
    snprintf(opening, sizeof opening, "P%d\n# netkiln %s\n", channels == 3 ? 6 : 5, kind);
    FILE *file = fopen(path, "rb");
    if (file) {
        const size_t length = fread(found, 1, strlen(opening), file);
        fclose(file);
        if (length && strcmp(found + 2, opening + 2)) return "it exists, and this program did not write it";
    }
    file = fopen(path, "wb");
    if (!file) return strerror(errno);
    fprintf(file, "%s%d %d\n%d\n", opening, width, height, bytes == 2 ? PPM_LARGEST_VALUE : 255);
    const int written = fwrite(pixels, 1, count, file) == count;
    return fclose(file) == 0 && written ? NULL : strerror(errno);
}

#endif
