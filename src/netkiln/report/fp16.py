"""The FP16 repair in the terminal."""

import math

from netkiln.compress.fp16 import Repair
from netkiln.report.terminal import print_table, say


def print_repair(repair: Repair) -> None:
    """What was rescaled and what stays FP32. The verdict is the caller's to print."""
    seen = f"on {repair.samples:,} image(s)"
    if repair.overflowing:
        say(f"  overflow  {len(repair.overflowing)} layer(s) passed 65,504 {seen}, first {repair.overflowing[0]}")
    else:
        say(f"  overflow  none {seen}")
    say(f"  scaled    {len(repair.scaled)} tensor(s), by powers of two")
    if repair.headroom is not None:
        say(f"  headroom  other images may give values {repair.headroom:,.0f} times as large")
    say(f"  in FP32   {len(repair.kept_in_fp32)} layer(s)")
    for kept in repair.kept_in_fp32:
        say(f"    {kept.name}: {kept.reason}")
    if repair.scaled:
        say()
        rows = (
            (layer.name, f"{layer.peak:,.6g}", f"2^{math.log2(layer.scale):.0f}", f"{layer.peak * layer.scale:,.4g}")
            for layer in repair.scaled
        )
        print_table(("layer", ">true peak", ">scale", ">stored peak"), rows)
