"""Peak memory of `data` and `run`, on an input and on ten times that input. It should not grow.

python -m benchmarks.memory CAMVID MODEL
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from netkiln.data.images import read_image
from netkiln.data.listing import find_images
from netkiln.data.video import VideoWriter

TIMES = 10
# The larger input's peak may pass the smaller one's by this share, for its list of file names.
ALLOWED_GROWTH = 0.1


def peak_megabytes(*arguments: object) -> float:
    """The peak resident memory of one netkiln command."""
    command = [sys.executable, "-m", "netkiln", *map(str, arguments)]
    # A child's peak starts from its parent's memory, so a small process in between starts it and reports on it.
    watcher = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak = int(subprocess.check_output([sys.executable, "-c", watcher, *command]))
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def repeated_dataset(camvid: Path, folder: Path, times: int) -> Path:
    for file in camvid.glob("*/*"):
        part = folder / file.parent.name
        part.mkdir(parents=True, exist_ok=True)
        for copy in range(times):
            (part / f"{copy}_{file.name}").symlink_to(file.resolve())
    (folder / "classes.txt").symlink_to((camvid / "classes.txt").resolve())
    return folder


def video(camvid: Path, path: Path, frames: int) -> Path:
    photos = [read_image(file) for file in find_images(camvid / "val")[:20]]
    writer = VideoWriter(path, photos[0], 30)
    for index in range(frames):
        writer.write(np.roll(photos[index % len(photos)], index, axis=1))
    writer.close()
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("camvid", type=Path, help="CamVid's folder, with train/, val/, their masks and classes.txt")
    parser.add_argument("model", help="a model that `netkiln run` takes as it is")
    parser.add_argument("--frames", type=int, default=200, help="frames of the shorter video")
    options = parser.parse_args()
    peaks: dict[str, list[float]] = {"data": [], "run": []}
    with tempfile.TemporaryDirectory() as name:
        for times in (1, TIMES):
            folder = Path(name) / str(times)
            peaks["data"].append(peak_megabytes("data", repeated_dataset(options.camvid, folder / "set", times)))
            if times == 1:  # The first run may compile the model, and the compiler's memory would count.
                peak_megabytes("run", options.model, find_images(options.camvid / "val")[0])
            clip = video(options.camvid, folder / "clip.mp4", options.frames * times)
            peaks["run"].append(peak_megabytes("run", options.model, clip, "-o", folder / "results"))
    for verb, (once, many) in peaks.items():
        print(f"{verb}: {once:.0f} MB, and {many:.0f} MB on {TIMES} times as much")
    sys.exit(any(many > once * (1 + ALLOWED_GROWTH) for once, many in peaks.values()))


if __name__ == "__main__":
    main()
