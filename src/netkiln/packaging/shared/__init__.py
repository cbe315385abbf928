"""A shared library, laid out as it is installed: with its headers, a C++ class, and files for CMake and pkg-config."""

import os
import shutil
from pathlib import Path

from netkiln.compiler import cc
from netkiln.compiler.c import render
from netkiln.errors import ToolchainError
from netkiln.files import Files
from netkiln.packaging.binary import export_lists, headers_of, interface_of, link_library
from netkiln.packaging.bindings import task_with_pixels
from netkiln.packaging.folder import folder_files
from netkiln.packaging.kind import Contents, Kind, Order, PackageCheck
from netkiln.packaging.platforms import default_target, has_platform, platform_compiler, platform_of, require_compiler


def _library_path(order: Order) -> str:
    platform = platform_of(order)
    return f"{'bin' if platform.system == 'windows' else 'lib'}/{platform.library(order.name)}"


def _write(contents: Contents) -> Files:
    artifact, name, platform = contents.artifact, contents.order.name, platform_of(contents.order)
    classes = [
        render("class.hpp", {**s.artifact.fields, "task": task_with_pixels(s)}, __name__) for s in contents.sizes
    ]
    fields = {**artifact.fields, "platform": platform, "library": _library_path(contents.order), "classes": classes}
    templates = {
        "README.md": "README.md",
        "CMakeLists.txt": "CMakeLists.txt",
        f"include/{name}.hpp": "model.hpp",
        f"lib/cmake/{name}/{name}Config.cmake": "Config.cmake",
        f"lib/pkgconfig/{name}.pc": "model.pc",
    }
    files: Files = {path: render(template, fields, __name__).encode() for path, template in templates.items()}
    files |= {f"include/{path}": data for path, data in headers_of(artifact).items()}
    source = folder_files(contents) | export_lists(interface_of(artifact))
    files |= {f"source/{path}": data for path, data in source.items()}
    linked = link_library(contents)
    files[fields["library"]] = linked.pop(platform.library(name))
    return files | {f"lib/{path}": data for path, data in linked.items()}


def _runner(order: Order) -> tuple[str, ...] | None:
    """What starts a program of that platform here: nothing, or QEMU with the system libraries of Debian's layout."""
    platform, foreign = platform_of(order), order.target.foreign
    if platform.is_host and order.target.runs_here:
        return ()
    if platform.system != "linux" or not foreign or not foreign.emulator or not shutil.which(foreign.emulator[0]):
        return None
    root = Path("/") if platform.is_host else Path("/usr", foreign.gnu)
    return (*foreign.emulator, "-L", str(root)) if any(root.glob("lib*/ld-linux*")) else None


def _check(contents: Contents, folder: Path) -> PackageCheck:
    """Links the self-tests of source/ against the library and headers as they were written."""
    order, folder, platform = contents.order, folder.absolute(), platform_of(contents.order)
    if (runner := _runner(order)) is None:
        return PackageCheck(None, f"this machine cannot run a library for {order.target.name} on {platform.name}")
    subject, library = "the shared library" + ", under emulation," * bool(runner), folder / _library_path(order)
    flags = *contents.artifact.flags, "-O1", f"-I{folder / 'include'}", f"-I{folder / 'source'}"
    checks = []
    with cc.temporary_folder() as name:
        # Beside the program, where each system finds it whatever the folder's path holds.
        linked = [shutil.copy(library, name), "-lm"]
        if platform.system == "windows":
            linked = [str(folder / "lib" / f"{order.name}.lib")]
        else:
            linked += [f"-Wl,-rpath,{'$ORIGIN' if platform.system == 'linux' else '@loader_path'}"]
        for suffix in (size.artifact.fields["suffix"] for size in contents.sizes):
            source, program = folder / "source" / "programs" / f"selftest{suffix}.c", Path(name, "selftest.exe")
            try:
                cc.run((*platform_compiler(order), *flags, str(source), *linked, "-o", os.fspath(program)), Path(name))
            except ToolchainError as error:
                return PackageCheck(False, f"a program cannot link the shared library: {' '.join(error.details[:1])}")
            checks += [PackageCheck.of_selftest(subject, (*runner, program), folder / "source")]
    return PackageCheck.worst(checks)


KIND = Kind(
    write=_write,
    check=_check,
    command=lambda contents, folder: ("cmake", "-S", folder, "-B", folder / "out"),
    names=lambda order: ["README.md", "CMakeLists.txt", f"include/{order.name}.h", _library_path(order)],
    default_target=default_target,
    accepts=has_platform,
    require=require_compiler,
    takes_platform=True,
    scores_photos=True,
)
