"""Draws the README's chart from the FP32 table in docs/performance.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parents[1] / "docs"
NETWORKS = {
    "yolo11n": "YOLO11n",
    "yolo11n-seg": "YOLO11n-seg",
    "mobilenet_v2": "MobileNet v2",
    "efficientnet_b0": "EfficientNet-B0",
    "convnext_atto": "ConvNeXt-atto",
    "deit_tiny": "DeiT-tiny",
    "segformer_b0": "SegFormer-B0",
}
COLORS = {
    "netkiln": "#d9480f",
    "ONNX Runtime": "#364fc7",
    "OpenVINO": "#74a9e6",
    "ncnn": "#868e96",
    "LiteRT": "#ced4da",
}


def milliseconds() -> dict[str, dict[str, float]]:
    """By network and engine, on one thread. NaN where an engine has no time."""
    section = (DOCS / "performance.md").read_text("utf-8").partition("## FP32")[2].partition("\n## ")[0]
    names, _, *rows = (re.findall(r"[^|*\s][^|*]*(?<! )", line) for line in section.splitlines() if line[:1] == "|")
    return {
        row["Network"]: {engine: float(row[engine]) if row[engine][0].isdigit() else np.nan for engine in COLORS}
        for row in (dict(zip(names, cells, strict=True)) for cells in rows)
        if row["Threads"] == "1"
    }


def main() -> None:
    times = milliseconds()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9})
    figure, axes = plt.subplots(figsize=(9, 2.6), layout="constrained")
    for place, (engine, color) in enumerate(COLORS.items(), -2):
        speeds = [times[name]["ONNX Runtime"] / times[name][engine] for name in NETWORKS]
        bars = axes.bar(np.arange(len(NETWORKS)) + 0.16 * place, speeds, 0.15, color=color, label=engine)
        if engine == "netkiln":
            axes.bar_label(bars, fmt="%.2f", color=color, weight="bold")
    axes.set_xticks(range(len(NETWORKS)), NETWORKS.values())
    axes.set_ylabel("Speed, with ONNX Runtime as 1")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(ncols=len(COLORS), frameon=False, loc="upper left")
    figure.savefig(DOCS / "images" / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
