"""Time and peak memory of `netkiln quantize`, on 100 photos and on 1,000. Memory should not grow.

python -m benchmarks.quantizing PHOTOS [MODEL]
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.memory import ALLOWED_GROWTH, peak_megabytes
from benchmarks.models import children_seconds
from netkiln.data.listing import find_images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of photos, which are repeated if they are too few")
    parser.add_argument("model", nargs="?", default="resnet18", help="a model that has a Card (default: resnet18)")
    parser.add_argument("--counts", nargs="+", type=int, default=[100, 1000], help="default: 100 1000")
    options = parser.parse_args()
    photos, peaks = find_images(options.photos), []
    for count in options.counts:
        with tempfile.TemporaryDirectory() as name:
            for index in range(count):
                photo = photos[index * len(photos) // count]
                Path(name, f"{index:05}{photo.suffix}").symlink_to(photo.resolve())
            start, cpu = time.perf_counter(), children_seconds()
            peaks.append(peak_megabytes("quantize", options.model, "-o", Path(name, "int8.onnx"), "--images", name))
        seconds = f"{time.perf_counter() - start:.0f} s, {children_seconds() - cpu:.0f} s of CPU"
        print(f"{count:,} photos: {seconds}, {peaks[-1]:.0f} MB", flush=True)
    sys.exit(max(peaks) > peaks[0] * (1 + ALLOWED_GROWTH))


if __name__ == "__main__":
    main()
