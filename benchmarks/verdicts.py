"""How often `quantize` passes on a few photos, as a Markdown table. Each draw is quantized and judged afresh.

The exit code is 1 if a network that is known to be bad ever passes, or a sound one passes under 9 times in 10.
"""

import argparse
import sys
import warnings
from collections import Counter

import numpy as np

from benchmarks import networks
from benchmarks.accuracy import CASES
from netkiln.data.listing import find_images
from netkiln.quantizing import AccuracyGoal, quantize_and_judge

# The network, its weights' bits, and whether it is sound: on 500 photos they keep about 0.6, 0.93 and 0.98 of top-1.
_SUBJECTS = (("mobilenet-0.25", 4, False), ("mobilenet-0.25", 8, True), ("resnet18", 8, True))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verdicts", description=__doc__)
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--photos", type=int, default=20, help="in each draw")
    options, missed = parser.parse_args(), False
    warnings.simplefilter("ignore")
    photos = find_images(networks.shared_path("data/imagenet/images"))
    print("| Network | Bits | Passed | Cannot tell | Failed | Scores, dB |\n|---|---|---|---|---|---|")
    for name, bits, is_sound in _SUBJECTS:
        model = next(case for case in CASES if case.network.name == name).load()
        verdicts, ratios = Counter[bool | None](), []
        for seed in range(options.draws):
            drawn = np.random.default_rng(seed).choice(len(photos), options.photos, replace=False)
            report = quantize_and_judge(
                model, "int8", [photos[index] for index in drawn], AccuracyGoal(), weight_bits=bits
            )
            verdicts[report.passed] += 1
            ratios.append(report.agreement.scores_db)
        counts = " | ".join(str(verdicts[verdict]) for verdict in (True, None, False))
        print(f"| {name} | {bits} | {counts} | {min(ratios):.1f} to {max(ratios):.1f} |", flush=True)
        missed |= verdicts[True] < 0.9 * options.draws if is_sound else verdicts[True] > 0
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
