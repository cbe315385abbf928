"""What preparing a photo and decoding its boxes add to YOLO11n's time at 640, on one thread, in C and in Python.

python -m benchmarks.decoding
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

import netkiln
from benchmarks.detectors import make_demo, reference_of
from benchmarks.measure import time_in_turn
from netkiln.data.images import read_image
from netkiln.tasks import decode, limits_for
from netkiln.tasks.samples import prepare_image

# The most that each may add.
WANTED_SHARES = {"yolo11n": 0.1, "yolo11n-seg": 0.2}
_OBJECTS, _ROUNDS = 5, 21
_PHOTO_SIZES = ((640, 425), (1920, 1080))


def measure(name: str, folder: Path) -> Iterator[tuple[tuple[int, int], float, float, float]]:
    """For each size of photo: the compiled network's milliseconds, and those of all else in C and in Python."""
    reference = reference_of(name)
    model = reference.load()
    make_demo(model, folder)
    sources = [Path(__file__).with_suffix(".c"), "libnet.a", "-lm"]
    includes = [f"-I{path.parent}" for header in ("net.h", "net_pixels.c", "ppm.h") for path in folder.rglob(header)]
    subprocess.run(
        [os.environ.get("CC", "cc"), "-std=c11", "-O2", *includes, *sources, "-o", "timer"], cwd=folder, check=True
    )
    engine, original = netkiln.compile(model, "reference"), read_image(reference.photo(folder))
    for size in _PHOTO_SIZES:
        rgb = cv2.resize(original, size)
        cv2.imwrite(str(folder / "sized.ppm"), rgb[..., ::-1])
        # Seeded weights find hundreds of objects, so the limit is put between the fifth and the sixth.
        score = float(np.mean([box.score for box in engine.predict(rgb).boxes[_OBJECTS - 1 : _OBJECTS + 1]]))
        printed = subprocess.check_output([folder / "timer", folder / "sized.ppm", str(score), str(_ROUNDS)], text=True)
        count, network, in_c = np.median(np.array(printed.split(), float).reshape(-1, 3), axis=0)
        assert count == _OBJECTS, count
        yield size, network, in_c, _in_python(model, rgb, engine(prepare_image(rgb, model)[0]), score)


def _in_python(model: netkiln.Model, rgb: np.ndarray, outputs: list[np.ndarray], score: float) -> float:
    def all_else() -> object:
        answer = decode(model, outputs, prepare_image(rgb, model)[1], limits_for(model, score))
        return [box.mask for box in answer.boxes]

    return time_in_turn({"python": all_else}, rounds=3, seconds=0.1)["python"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keeps the compiled networks")
    arguments, is_over = parser.parse_args(), False
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as temporary:
        for name, wanted in WANTED_SHARES.items():
            for size, network, *rest in measure(name, (arguments.folder or Path(temporary)).absolute() / name):
                shares = (
                    f"{who} {ms:.2f} ms, {ms / network:.1%}" for who, ms in zip(("C", "Python"), rest, strict=True)
                )
                print(f"{name}, photo {size[0]}x{size[1]}: network {network:.1f} ms; {'; '.join(shares)}", flush=True)
                is_over |= size == _PHOTO_SIZES[0] and max(rest) > wanted * network
    return int(is_over)


if __name__ == "__main__":
    sys.exit(main())
