"""The frame rate of `run` on a video with JSON output, against that of the bare network.

python -m benchmarks.video yolov4-tiny.cfg PHOTOS --threads 2
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

import netkiln
from netkiln.data.images import read_image
from netkiln.data.listing import find_images
from netkiln.data.video import VideoWriter
from netkiln.engines.base import Engine
from netkiln.tasks.samples import prepare_image

WANTED_SHARE = 0.8
_FRAMES_OF_EACH_PHOTO = 30


def write_video(photos: Path, path: Path, frames: int, size: tuple[int, int]) -> Path:
    """Pans across one photo after another."""
    files = find_images(photos)
    writer = VideoWriter(path, np.zeros((*size[::-1], 3), np.uint8), 30)
    for index in range(frames):
        scene, shift = divmod(index, _FRAMES_OF_EACH_PHOTO)
        if not shift:
            photo = cv2.resize(read_image(files[scene % len(files)]), size)
        writer.write(np.roll(photo, 4 * shift, axis=1))
    writer.close()
    return path


def bare_rate(engine: Engine, photo: Path, frames: int) -> float:
    tensor, _ = prepare_image(photo, engine.model)
    start = time.perf_counter()
    for _ in range(frames):
        engine(tensor)
    return frames / (time.perf_counter() - start)


def run_rate(engine: Engine, video: Path, score: float | None) -> tuple[float, float]:
    """Frames a second, opening the video included, and the boxes in a frame."""
    start = time.perf_counter()
    lines = [json.dumps(result.to_record()) for result in netkiln.run(engine, video, score=score)]
    return len(lines) / (time.perf_counter() - start), sum(line.count('"xyxy"') for line in lines) / len(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="weights that are missing are seeded")
    parser.add_argument("photos", type=Path, help="a folder of photos to make the video from")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--size", type=int, nargs=2, default=(1280, 720), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--score", type=float, help="raise it where seeded weights find boxes everywhere")
    parser.add_argument("--frames", type=int, default=120)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    engine = netkiln.compile(netkiln.load(options.model, random_weights=True), threads=options.threads)
    with tempfile.TemporaryDirectory() as folder:
        video = write_video(options.photos, Path(folder, "clip.mp4"), options.frames, tuple(options.size))
        photo = find_images(options.photos)[0]
        # They take turns, so that a change in the machine's speed meets both alike.
        rounds = [
            (bare_rate(engine, photo, options.frames), *run_rate(engine, video, options.score))
            for _ in range(options.rounds)
        ]
    bare, running, boxes = map(statistics.median, zip(*rounds, strict=True))
    print(f"network {bare:.1f} a second; run {running:.1f}, {running / bare:.0%}; {boxes:.0f} boxes in a frame")
    sys.exit(running < WANTED_SHARE * bare)


if __name__ == "__main__":
    main()
