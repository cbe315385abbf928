// Prints the objects in each frame of a camera, whose raw frames come on stdin. docs/guides/frames.md shows how to run it.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "detector.hpp"

struct Format {
    int number;
    size_t bytes_per_pixel;  // 0 where planes of colour follow one of brightness.
};

// By the names that FFmpeg's -pix_fmt takes.
static const std::map<std::string, Format> formats = {
    {"nv12", {DETECTOR_NV12, 0}},    {"nv21", {DETECTOR_NV21, 0}},    {"yuv420p", {DETECTOR_I420, 0}},
    {"yuyv422", {DETECTOR_YUYV, 2}}, {"uyvy422", {DETECTOR_UYVY, 2}}, {"rgb24", {DETECTOR_RGB, 3}},
    {"bgr24", {DETECTOR_BGR, 3}},    {"rgba", {DETECTOR_RGBA, 4}},    {"bgra", {DETECTOR_BGRA, 4}},
};

static bool is_side(int pixels) { return pixels > 0 && pixels <= 32768; }

static size_t bytes_of(const Format &format, size_t width, size_t height) {
    if (format.bytes_per_pixel == 0) return width * height + 2 * ((width + 1) / 2) * ((height + 1) / 2);
    return width * height * format.bytes_per_pixel;
}

static void watch(detector_frame frame, size_t frame_bytes) {
    detector_model detector;  // Its arena and threads are made once, here.
    std::vector<unsigned char> pixels(frame_bytes);
    frame.planes[0] = pixels.data();  // Any other planes follow this one.
    for (long number = 0;; number++) {
        const size_t read = std::fread(pixels.data(), 1, frame_bytes, stdin);
        if (read == 0) return;
        if (read < frame_bytes) throw std::runtime_error("the input ends inside a frame: check its size and format");
        for (const detector_box &box : detector.detect(frame)) {
            std::printf("%ld %s %.3f %.1f %.1f %.1f %.1f\n", number, detector_label(box.index), box.score, box.left,
                        box.top, box.right, box.bottom);
        }
        std::fflush(stdout);
    }
}

int main(int argc, char **argv) {
    detector_frame frame = {};
    if (argc < 3 || argc > 4 || std::sscanf(argv[1], "%5dx%5d", &frame.width, &frame.height) != 2 ||
        !is_side(frame.width) || !is_side(frame.height) || !formats.count(argv[2])) {
        std::fprintf(stderr, "usage: %s WIDTHxHEIGHT FORMAT [QUARTER_TURNS]\nFormats:", argv[0]);
        for (const auto &format : formats) std::fprintf(stderr, " %s", format.first.c_str());
        std::fputc('\n', stderr);
        return 2;
    }
    const Format format = formats.at(argv[2]);
    frame.format = format.number;
    frame.turns = argc > 3 ? std::atoi(argv[3]) : 0;
    try {
        watch(frame, bytes_of(format, size_t(frame.width), size_t(frame.height)));
    } catch (const std::exception &error) {
        std::fprintf(stderr, "error: %s\n", error.what());
        return 2;
    }
}
