/* Times the pixel entry of a detector named `net`, and the network inside it. decoding.py builds and runs it. */
#define _POSIX_C_SOURCE 199309L
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "net.h"
#include "ppm.h"

static double network_ms;

static double now_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return 1e3 * (double)time.tv_sec + 1e-6 * (double)time.tv_nsec;
}

static int stopped(int status) {
    network_ms = now_ms() - network_ms;
    return status;
}

#define net_run(...) (network_ms = now_ms(), stopped(net_run(__VA_ARGS__)))
#include "net_pixels.c"

/* PHOTO SCORE ROUNDS. Prints the boxes, the network's milliseconds and all else's, for each round. */
int main(int argc, char **argv) {
    static _Alignas(NET_ARENA_ALIGNMENT) unsigned char arena[NET_PIXELS_ARENA_BYTES];
    static net_box boxes[NET_DEFAULT_MAX_BOXES];
    ppm_image file;
    if (argc != 4 || ppm_read(argv[1], &file)) return 2;
    const net_image image = {file.pixels, file.width, file.height, 0, NET_RGB};
    uint8_t *mask = malloc((size_t)file.width * (size_t)file.height);
    for (int round = 0; round < atoi(argv[3]); round++) {
        const double start = now_ms();
        const int count =
            net_detect(arena, NULL, &image, strtof(argv[2], NULL), NET_DEFAULT_IOU, boxes, NET_DEFAULT_MAX_BOXES);
#ifdef NK_EXTRAS_H
        for (int i = 0; i < count; i++) net_box_mask(arena, &image, &boxes[i], mask);
#endif
        printf("%d %f %f\n", count, network_ms, now_ms() - start - network_ms);
    }
    free(mask);
    return 0;
}
