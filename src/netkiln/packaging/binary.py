"""Links an Artifact into a shared library that exports its interface and nothing else."""

import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from netkiln.compiler import cc
from netkiln.compiler.emit import Artifact
from netkiln.compiler.toolchain import compile_library, compiler_of
from netkiln.errors import ToolchainError
from netkiln.files import Files
from netkiln.packaging.kind import Contents
from netkiln.packaging.platforms import MACOS, platform_compiler, platform_of


def headers_of(artifact: Artifact) -> Files:
    return {path: artifact.files[path] for path in (f"{artifact.name}.h", f"{artifact.name}_pool.h")}


def interface_of(artifact: Artifact) -> list[str]:
    """The functions that the headers declare."""
    text = b"".join(headers_of(artifact).values()).decode()
    return re.findall(rf"(?m)^(?!typedef |static )\w[\w *]*?\b({artifact.name}_\w+)\(", text)


def export_lists(functions: Sequence[str]) -> Files:
    """As the linkers of Linux, Windows and macOS read them."""
    texts = {
        "exports.map": "{\nglobal:\n" + "".join(f"    {name};\n" for name in functions) + "local: *;\n};\n",
        "exports.def": "EXPORTS\n" + "".join(f"    {name}\n" for name in functions),
        "exports.txt": "".join(f"_{name}\n" for name in functions),
    }
    return {path: text.encode() for path, text in texts.items()}


def link_library(contents: Contents, sources: Files | None = None, functions: Sequence[str] = ()) -> Files:
    """The library, and on Windows NAME.lib to link against. Further `sources` add `functions` to what it exports."""
    artifact, platform, linker = contents.artifact, platform_of(contents.order), platform_compiler(contents.order)
    compiler, runtime = _fastest_compiler(contents, linker)
    library, more = platform.library(artifact.name), export_lists([*interface_of(artifact), *functions])
    made = [library]
    if platform.system == "linux":
        options = [f"-Wl,-soname,{library}", "-Wl,--version-script,exports.map", "-Wl,-z,defs", "-s", "-lm", "-pthread"]
    elif platform.system == "windows":
        made += [f"{artifact.name}.lib"]
        # With MinGW, -static keeps its own DLLs out of what the library needs.
        options = ["exports.def", f"-Wl,--out-implib,{made[1]}", "-s", *["-static"] * ("-target" not in linker)]
    else:
        # Zig's linker ignores a list of exports here, so the compiler hides what the headers do not declare.
        oldest = f"-mmacosx-version-min={MACOS}"
        compiler = (*compiler, oldest, "-fvisibility=hidden", "-include", "nk_exports.h")
        shown = f'#pragma GCC visibility push(default)\n#include "{artifact.name}_pool.h"\n#pragma GCC visibility pop\n'
        more["nk_exports.h"] = shown.encode()
        options = [oldest, f"-Wl,-install_name,@rpath/{library}", "-Wl,-S"]
    with cc.temporary_folder() as name:
        objects = compile_library(artifact, folder := Path(name), more | (sources or {}), compiler)
        linked = *(path.name for path in objects.values()), *runtime
        cc.run((*linker, "-O2", "-shared", *linked, *options, "-o", library), folder)
        return {path: (folder / path).read_bytes() for path in made}


def _fastest_compiler(contents: Contents, linker: tuple[str, ...]) -> tuple[tuple[str, ...], list[str]]:
    """What makes the objects, and any library of its own that they need.

    Linux's own compiler has made the objects that were checked and timed, so Zig only links those for an older glibc.
    """
    platform, target = platform_of(contents.order), contents.order.target
    if (
        linker[: len(cc.ZIG)] == cc.ZIG
        and platform.system == sys.platform == "linux"
        and (platform.is_host or target.foreign)
    ):
        with suppress(ToolchainError):
            own = compiler_of(contents.artifact)
            if own[: len(cc.ZIG)] != cc.ZIG and "musl" not in cc.run((*own, "-dumpmachine"), None):
                return own, [cc.run((*own, "-print-libgcc-file-name"), None).strip()]
    return linker, []
