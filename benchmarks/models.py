"""Builds every shared model, and any further files: `python -m benchmarks.models [FILE ...]`.

Each build is a process of its own with an empty cache, and its CPU time includes the C compiler's. Results are kept in
a file as they come, so that a second run builds only what has not passed yet.
"""

import argparse
import json
import lzma
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

SHARED = Path(os.environ.get("NETKILN_TEST_DATA", "../shared")) / "models"
NETWORKS = (".cfg", ".prototxt", ".onnx", ".xz", ".tflite", ".pb", ".meta")

# What a file cannot say itself, by its folder.
OPTIONS = {
    "tensorflow/deeplabv3-mnv2-portrait": "--size 513x513",
    "tensorflow/espcn": "--size 320x240",
    "tensorflow/unet-nuclei-checkpoint": "--outputs Softmax",
}


def build(path: Path, options: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if path.suffix == ".xz":
            (folder / path.stem).write_bytes(lzma.decompress(path.read_bytes()))
            path = folder / path.stem
        command = [sys.executable, "-m", "netkiln", "build", str(path), "-o", str(folder / "out"), "--json", *options]
        before = children_seconds()
        environment = os.environ | {"NETKILN_CACHE": str(folder / "cache")}
        done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    row: dict[str, Any] = {"passed": False, "seconds": children_seconds() - before}
    report = json.loads(done.stdout or "{}")
    if not report.get("verification"):
        return row | {"failure": " ".join(done.stderr.split())[-300:] or report.get("not_run") or "no report"}
    return (
        row
        | {key: report[key] for key in ("passed", "precision", "steps")}
        | {"error": report["verification"]["error"]}
    )


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def table_line(name: str, row: dict[str, Any]) -> str:
    if "failure" in row:
        return f"| {name} | no: {row['failure']} | | | | {row['seconds']:.0f} |"
    error = "not finite" if row["error"] is None else f"{float(row['error']):.1e}"
    passed = "yes" if row["passed"] else "no"
    return f"| {name} | {passed} | {row['precision']} | {row['steps']} | {error} | {row['seconds']:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="Further models, built with no options.")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="Build those whose name holds a TEXT.")
    parser.add_argument("--results", type=Path, default=Path("build/models.json"), help="Delete it to start afresh.")
    arguments = parser.parse_args()
    shared = sorted(path for path in SHARED.rglob("*") if path.suffix in NETWORKS)
    if not shared:
        parser.error(f"{SHARED} holds no models; set NETKILN_TEST_DATA")
    paths = {path.relative_to(SHARED).as_posix(): path for path in shared} | {
        str(path): path for path in arguments.files
    }
    names = [name for name in paths if any(text in name for text in arguments.only)]
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    arguments.results.parent.mkdir(parents=True, exist_ok=True)

    print("| Model | Passed | Precision | Steps | Error | CPU s |\n|---|---|---|---|---|---|")
    for name in names:
        if not results.get(name, {}).get("passed"):
            results[name] = build(paths[name], OPTIONS.get(name.rpartition("/")[0], "").split())
            arguments.results.write_text(json.dumps(results, indent=1))
        print(table_line(name, results[name]), flush=True)
    passed = sum(bool(results[name]["passed"]) for name in names)
    print(f"\n{passed} of {len(names)} passed")
    sys.exit(passed < len(names))


if __name__ == "__main__":
    main()
