"""A wheel: the library, and the Python of runtime/ that calls it, which needs numpy alone."""

import json
import keyword
import sys
import zipfile
from importlib.resources import files as resources
from pathlib import Path

from netkiln.compiler.c import render
from netkiln.compiler.cc import temporary_folder
from netkiln.errors import UsageError
from netkiln.files import Files
from netkiln.folders import earlier_files
from netkiln.keywords import Keyword
from netkiln.packaging.binary import link_library
from netkiln.packaging.bindings import answer_files, answer_functions, describe
from netkiln.packaging.kind import Contents, Kind, Order, PackageCheck
from netkiln.packaging.platforms import default_target, has_platform, platform_of, require_compiler
from netkiln.packaging.wheel.archive import platform_tag, project_of, wheel_of
from netkiln.packaging.wheel.selftest import SELFTEST, VECTORS, check_installed, selftest_files

# Likely to be installed beside a network. pip would replace a project of the same name, or write over its files.
_NEIGHBOURS = (
    "cv2 jax keras matplotlib ncnn netkiln numpy onnx onnxruntime opencv_python openvino pandas pil pillow pip scipy "
    "setuptools skimage sklearn tensorflow tensorrt timm torch torchvision transformers ultralytics wheel yaml"
)


def runtime_files(package: str) -> Files:
    """The modules in a kind's runtime/, which are shipped as they are."""
    modules = sorted(resources(package).joinpath("runtime").iterdir(), key=lambda file: file.name)
    return {file.name: file.read_text(encoding="utf-8").encode() for file in modules if file.name.endswith(".py")}


def python_files(contents: Contents) -> Files:
    """The package that Python imports, by path within it."""
    library, files = platform_of(contents.order).library(contents.order.name), runtime_files(__name__)
    own = {"library": library, "target": None if contents.artifact.variants else contents.order.target.name}
    files["model.json"] = json.dumps(describe(contents) | own, indent=1).encode()
    files[library] = link_library(contents, answer_files(contents), answer_functions(contents))[library]
    return files | {"py.typed": b""}


def _write(contents: Contents) -> Files:
    name, platform, package = contents.order.name, platform_of(contents.order), python_files(contents)
    fields = {**contents.artifact.fields, "platform": platform, "model": describe(contents)}
    readme = render("README.md", fields, __name__)
    path, wheel = wheel_of(name, package, platform_tag(platform, package[platform.library(name)]), readme)
    return {path: wheel, "README.md": readme.encode()} | selftest_files(contents)


def _wheel_in(folder: Path) -> Path:
    return next(folder / name for name in earlier_files(folder) if name.endswith(".whl"))


def _check(contents: Contents, folder: Path) -> PackageCheck:
    with temporary_folder() as installed, zipfile.ZipFile(_wheel_in(folder)) as wheel:
        wheel.extractall(installed)
        return check_installed("the wheel", contents, folder, Path(installed))


def _require(order: Order) -> None:
    is_pythons = keyword.iskeyword(order.name) or order.name in sys.stdlib_module_names
    if is_pythons or project_of(order.name) in _NEIGHBOURS.split():
        raise UsageError(
            f"the package cannot be called {order.name}, since Python or a library already uses that name",
            f"Give another, as in {Keyword('name', f'{order.name}_net')}.",
        )
    require_compiler(order)


KIND = Kind(
    write=_write,
    check=_check,
    command=lambda contents, folder: ("pip", "install", _wheel_in(folder)),
    names=lambda order: ["README.md", SELFTEST, VECTORS],
    default_target=default_target,
    accepts=has_platform,
    require=_require,
    takes_platform=True,
)
