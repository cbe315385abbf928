"""An npm package: the C as one WebAssembly module, with typed JavaScript around it, and a demo page.

The files of module/ are the same in every package. All that they know of the model is in model.js.
"""

import json
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np

from netkiln.compiler.c import render
from netkiln.compiler.cc import temporary_folder
from netkiln.compiler.toolchain import WASM_LINKING, compile_library, compiler_for, link
from netkiln.engines.emulated import why_not_run
from netkiln.errors import UsageError
from netkiln.files import Files
from netkiln.keywords import Keyword
from netkiln.packaging.bindings import answer_files, answer_functions, describe, task_with_pixels
from netkiln.packaging.kind import Contents, Kind, Order, PackageCheck
from netkiln.tasks.draw import SEEN, palette, short_label, starts_with_background
from netkiln.tasks.keypoints import COCO_LIMBS, COCO_POINTS

_MODULE = "index.js", "index.d.ts", "node.js", "answers.js", "draw.js", "draw.d.ts", "index.html", "demo.js"
# `import "net"` gives Node's own module, whatever is installed.
_NODE_MODULES = (
    "async_hooks buffer child_process cluster console constants crypto dgram diagnostics_channel dns domain events fs "
    "http http2 https inspector module net node_modules os path perf_hooks process punycode querystring readline repl "
    "stream string_decoder sys timers tls trace_events tty url util v8 vm wasi worker_threads zlib"
)
_SUBJECT = "the package under Node"


def _require(order: Order) -> None:
    compiler_for(order.target)
    if order.batch > 1:
        raise UsageError(
            f"{Keyword('package', order.package)} takes one image at a time", f"Leave out {Keyword('batch')}."
        )


def _write(contents: Contents) -> Files:
    artifact, description = contents.artifact, describe(contents)
    name, labels = artifact.name.lower(), description["labels"]
    for own, size in zip(description["sizes"], contents.sizes, strict=True):
        own["steps"] = len(size.artifact.plan.steps)
    description["limits_used"] = sorted(task.limits_used) if (task := task_with_pixels(contents.sizes[0])) else []
    style = {
        "captions": list(map(short_label, labels)),
        "colors": palette(max(len(labels), 1), contents.order.model.card.colors),
        "person": {"points": len(COCO_POINTS), "limbs": COCO_LIMBS},
        "seen": SEEN,
        "firstTinted": int(starts_with_background(labels)),
    }
    fields = {**artifact.fields, "description": description, "style": style}
    fields["package"] = f"{name}-model" if name in _NODE_MODULES.split() else name
    result: Files = {f"c/{path}": data for path, data in (artifact.files | answer_files(contents)).items()}
    result |= {path: files(__name__).joinpath("module", path).read_text("utf-8").encode() for path in _MODULE}
    result |= {path: render(path, fields, __name__).encode() for path in ("package.json", "model.js", "README.md")}
    return result | {"model.wasm": _module(contents)}


def _module(contents: Contents) -> bytes:
    """It imports nothing."""
    functions = [f"{contents.artifact.name}_status_text", *answer_functions(contents)]
    functions += [f"{size.artifact.prefix}_run_steps" for size in contents.sizes]
    options = "-mexec-model=reactor", *WASM_LINKING, *(f"-Wl,--export={function}" for function in functions)
    with temporary_folder() as folder:
        objects = compile_library(contents.artifact, Path(folder), answer_files(contents))
        return link(contents.artifact, list(objects.values()), Path(folder, "model.wasm"), *options).read_bytes()


def _check(contents: Contents, folder: Path) -> PackageCheck:
    if reason := why_not_run(contents.order.target):
        return PackageCheck(None, reason)
    script = files(__name__).joinpath("check.mjs").read_text("utf-8")
    command = "node", "--input-type=module", "-e", script, (folder / "node.js").absolute().as_uri()
    given = b"".join(
        np.asarray(array, port.tensor.dtype).tobytes()
        for size in contents.sizes
        for array, port in zip(size.inputs, size.artifact.plan.inputs, strict=True)
    )
    ran = subprocess.run(command, input=given, capture_output=True, check=False)
    if ran.returncode:
        return PackageCheck(False, f"{_SUBJECT} stopped: {ran.stderr.decode(errors='replace').strip()[-300:]}")
    arrays = iter(json.loads(ran.stdout))
    outputs = [
        [np.frombuffer(bytes.fromhex(next(arrays)), port.tensor.dtype) for port in size.artifact.plan.outputs]
        for size in contents.sizes
    ]
    return PackageCheck.of(_SUBJECT, contents, outputs)


KIND = Kind(
    write=_write,
    check=_check,
    command=lambda contents, folder: (Path(sys.executable).name, "-m", "http.server", "-b", "127.0.0.1", "-d", folder),
    names=lambda order: [*_MODULE, "package.json", "model.js", "model.wasm", "README.md"],
    default_target=lambda platform: "wasm",
    accepts=lambda target: target.is_wasm,
    require=_require,
)
