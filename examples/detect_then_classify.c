/* Finds the objects in a photo, and has a second network classify each. docs/guides/frames.md shows how to run it. */
#include <stdio.h>
#include <stdlib.h>

#include "classifier.h"
#include "detector_pool.h"

enum { THREADS = 2, MOST_BOXES = 20 };

/* The networks take turns, so one arena and one pool of threads serve both. */
static union {
    _Alignas(DETECTOR_ARENA_ALIGNMENT) unsigned char detector[DETECTOR_PIXELS_ARENA_BYTES_FOR(THREADS)];
    _Alignas(CLASSIFIER_ARENA_ALIGNMENT) unsigned char classifier[CLASSIFIER_PIXELS_ARENA_BYTES_FOR(THREADS)];
} arena;
static detector_pool pool;

/* Returns NULL, or what went wrong. */
static const char *describe(const detector_frame *frame) {
    detector_box boxes[MOST_BOXES];
    const int count = detector_detect_frame(&arena, &pool.threads, frame, NULL, 1, DETECTOR_DEFAULT_SCORE,
                                            DETECTOR_DEFAULT_IOU, boxes, MOST_BOXES, NULL);
    if (count < 0) return detector_status_text(count);

    /* Boxes and crops are both in the frame's own pixels, and no pixel is copied. */
    classifier_crop crops[MOST_BOXES];
    classifier_class best[MOST_BOXES];
    for (int i = 0; i < count; i++) {
        crops[i] = classifier_crop_of(frame, boxes[i].left, boxes[i].top, boxes[i].right, boxes[i].bottom);
    }
    const int status = classifier_classify_frame(&arena, &pool.threads, frame, crops, count, best, 1);
    if (status < 0) return classifier_status_text(status);

    for (int i = 0; i < count; i++) {
        printf("%s %.3f at %d %d %d %d: %s %.3f\n", detector_label(boxes[i].index), boxes[i].score, crops[i].left,
               crops[i].top, crops[i].width, crops[i].height, classifier_label(best[i].index), best[i].score);
    }
    return NULL;
}

static int fail(const char *problem) {
    fprintf(stderr, "error: %s\n", problem);
    return 2;
}

/* WIDTHxHEIGHT, with that many pixels of RGB on stdin. */
int main(int argc, char **argv) {
    detector_frame frame = {.format = DETECTOR_RGB};
    if (argc != 2 || sscanf(argv[1], "%5dx%5d", &frame.width, &frame.height) != 2 || frame.width < 1 ||
        frame.height < 1) {
        return fail("give the photo's WIDTHxHEIGHT, and its raw RGB on stdin");
    }
    const size_t rows = (size_t)frame.height, row_bytes = (size_t)frame.width * 3;
    void *pixels = calloc(rows, row_bytes);
    if (!pixels) return fail("there is not enough memory for the photo");
    if (fread(pixels, row_bytes, rows, stdin) < rows || getchar() != EOF) return fail("stdin is not RGB of that size");
    frame.planes[0] = pixels;

    if (detector_pool_start(&pool, THREADS) != DETECTOR_OK) return fail("the threads did not start");
    const char *problem = describe(&frame);
    detector_pool_stop(&pool);
    free(pixels);
    return problem ? fail(problem) : 0;
}
