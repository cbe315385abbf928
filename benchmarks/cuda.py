"""Everything that needs an NVIDIA GPU: the cuda engine's tests, then eager runs timed beside graph replays.

python -m benchmarks.cuda [NETWORK ...] [--images FOLDER] [--seconds S]
"""

import argparse
import subprocess
import sys
from pathlib import Path

import netkiln
from benchmarks import networks
from netkiln.engines.cuda import Gpu
from netkiln.profiling.cuda.views import print_cuda_profile


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "names", nargs="*", default=["main", "small"], help="networks or groups, as in the speed benchmark"
    )
    parser.add_argument("--images", type=Path, help="photos, to time the stages from file to drawing too")
    parser.add_argument("--seconds", type=float, default=2.0)
    options = parser.parse_args()
    try:
        print(f"On {Gpu().name}", flush=True)
        tests = Path(__file__).parents[1] / "tests" / "engines" / "cuda"
        if subprocess.run([sys.executable, "-m", "pytest", "-q", tests], check=False).returncode:
            sys.exit("The tests fail, so the times would mean nothing.")
        for network in networks.select(options.names):
            model = networks.load(network)
            for fp16 in (False, True):
                print()
                print_cuda_profile(netkiln.profile_cuda(model, options.images, fp16=fp16, seconds=options.seconds))
    except netkiln.NetkilnError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
