"""The shared library, used as a C or C++ programmer would."""

import os
import re
import shlex
import shutil

import pytest
from PIL import Image

import netkiln
from netkiln.compiler import toolchain
from netkiln.packaging import shared

from support import require, toys
from support.compiling import run
from support.every_task import KINDS, network_for
from support.packages import PERSON, PERSON_SCORE, run_bare, skier, yolo_fastest
from support.small_networks import tiny
from support.wine import ZIG_FOR_WINDOWS, wine_in

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::netkiln.errors.NetkilnWarning")]

STRICT = "-std=c++11 -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror"
# A detector, and a classifier of its best box on the same threads.
TWO_MODELS = """
#include <cstdio>
#include <finder.hpp>
#include <colors.hpp>

int main() {
    std::vector<unsigned char> rgb(640 * 425 * 3);
    if (std::fread(rgb.data(), 1, rgb.size(), std::fopen("skier.rgb", "rb")) != rgb.size()) return 1;
    const finder_frame frame = {FINDER_RGB, 640, 425, {rgb.data()}, {0}, 0};
    finder_model started(2), finder(std::move(started));
    colors_model colors(finder.threads());
    const finder_box box = finder.detect(frame).at(0);
    const finder_crop crop = finder_crop_of(&frame, box.left, box.top, box.right, box.bottom);
    std::printf("%s %f %f %f %f %f ", finder_label(box.index), box.score, box.left, box.top, box.right, box.bottom);
    std::puts(colors_label(colors.classify(frame, &crop).at(0).index));
    try {
        finder.detect(finder_frame());
    } catch (const std::runtime_error &error) {
        std::puts(error.what());
    }
}
"""
APP = f"""
cmake_minimum_required(VERSION 3.16)
project(app CXX)
find_package(finder REQUIRED)
find_package(colors REQUIRED)
add_executable(app main.cpp)
target_compile_options(app PRIVATE {STRICT})
target_link_libraries(app finder::finder colors::colors)
"""
# For each kind of network: a call of its class, and the same figure from netkiln's answer.
CALLS = {
    "classify": ("model.classify(frame)[1].score", lambda answer: answer.classes[1].score),
    "segment": ("model.segment(frame).back()", lambda answer: answer.mask[-1, -1]),
    "pose": ("model.pose(frame).back().x", lambda answer: answer.keypoints[-1, 0]),
    "depth": ("model.depth(frame).back()", lambda answer: answer.depth[-1, -1]),
    "image": ("model.make_image(frame).pixels.back()", lambda answer: answer.image[-1, -1, -1]),
    "embed": ("model.embed(frame).back()", lambda answer: answer.embedding[-1]),
    "text": ("model.text(frame).size()", lambda answer: len(answer.text.encode())),
    "raw": ("model.prepare(frame).size()", lambda answer: 3 * answer.outputs[1].size),
    "masks": ("sum(model.box_mask(frame, model.detect(frame)[0]))", lambda answer: answer.boxes[0].mask.sum()),
}


def build(model, folder, name="net", **options):
    return netkiln.build(model, folder, package="shared", name=name, **options)


def exports(library):
    if library.suffix == ".so":
        return set(run("nm", "-D", "--defined-only", "--format=just-symbols", library).stdout.split())
    require("llvm-objdump")
    listing = run("llvm-objdump", *(["-p"] if library.suffix == ".dll" else ["--macho", "--exports-trie"]), library)
    # Those with more underscores are the linker's own.
    return set(re.findall(r"(?m)0x\w+ +_?([a-z]\w+)$", listing.stdout))


def interface(*more):
    usual = "run", "run_steps", "step_name", "status_text", "pool_start", "pool_stop"
    return {f"net_{name}" for name in (*usual, *more)}


def test_it_installs_with_no_compiler_and_finds_the_skier(tmp_path):
    require("cmake", "c++", "make")
    prefix = tmp_path / "a prefix"
    for name, model, target in (("finder", yolo_fastest(), None), ("colors", toys.color_classifier(), "portable")):
        report = build(model, tmp_path / name, name, target=target)
        assert report.passed and report.package_check.passed
        cmake, make = shutil.which("cmake"), f"-DCMAKE_MAKE_PROGRAM={shutil.which('make')}"
        run_bare(cmake, *report.command[1:], make, cwd=tmp_path, CC="none", CXX="none")
        run_bare(cmake, "--install", report.command[-1], "--prefix", prefix, cwd=tmp_path)
        shutil.rmtree(tmp_path / name)

    toys.save(tmp_path / "main.cpp", TWO_MODELS), toys.save(tmp_path / "CMakeLists.txt", APP)
    run("cmake", "-S", tmp_path, "-B", tmp_path / "out", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "out")
    toys.save(tmp_path / "skier.rgb", skier().tobytes())
    found, refusal = run_bare(tmp_path / "out" / "app", cwd=tmp_path).splitlines()
    label, score, *xyxy, color = found.split()
    assert (label, float(score)) == ("person", pytest.approx(PERSON_SCORE, abs=0.005))
    assert list(map(float, xyxy)) == pytest.approx(PERSON, abs=2)
    assert color == list(toys.PRIMARIES)[skier()[33:382, 303:483].mean((0, 1)).argmax()]
    assert refusal.startswith("finder: the image has no pixels")


def test_pkg_config_builds_the_demo_wherever_the_folder_lies(tmp_path):
    require("pkg-config")
    build(toys.color_classifier(), tmp_path / "first", target="portable")
    home = (tmp_path / "first").rename(tmp_path / "moved")
    flags = run("pkg-config", "--cflags", "--libs", home / "lib" / "pkgconfig" / "net.pc").stdout
    run("cc", home / "source" / "programs" / "demo.c", *shlex.split(flags), "-o", tmp_path / "demo")
    Image.fromarray(toys.plain("blue")).save(tmp_path / "blue.ppm")
    assert run_bare(tmp_path / "demo", "blue.ppm", cwd=tmp_path, LD_LIBRARY_PATH=home / "lib").startswith("blue")


def test_the_class_has_every_tasks_answer(tmp_path):
    require("c++")
    assert set(KINDS) - set(CALLS) == {"keypoints", "rotated"}
    lines, expected, flags = [], [], []
    for kind, (call, figure) in CALLS.items():
        model, name = network_for(kind, tmp_path), f"net_{kind}"
        build(model, tmp_path / name, name, target="portable")
        photo = toys.noise(3, *model.size)
        expected += [figure(netkiln.compile(model, engine="reference").predict(photo))]
        lines += [
            f"{{ const unsigned char rgb[] = {{{', '.join(map(str, photo.ravel()))}}}; {name}_model model;"
            f"const netkiln_frame frame = {{0, {model.size[0]}, {model.size[1]}, {{rgb}}, {{0}}, 0}};"
            f'std::printf("%f\\n", static_cast<double>({call})); }}'
        ]
        flags += ["-include", tmp_path / name / "include" / f"{name}.hpp", f"-l{name}", f"-L{tmp_path / name / 'lib'}"]
    total = "static int sum(std::vector<uint8_t> v) { int n = 0; for (int i : v) n += i; return n; }"
    source = toys.save(tmp_path / "main.cpp", f"#include <cstdio>\n{total}\nint main() {{ {''.join(lines)} }}\n")
    run("c++", *STRICT.split(), source, *flags, "-o", tmp_path / "main")
    said = run_bare(tmp_path / "main", cwd=tmp_path, LD_LIBRARY_PATH=os.pathsep.join(map(str, tmp_path.glob("*/lib"))))
    assert list(map(float, said.split())) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("platform", "library", "passed"),
    [
        (None, "lib/libnet.so", True),
        ("linux-aarch64", "lib/libnet.so", True),
        ("macos-arm64", "lib/libnet.dylib", None),
    ],
)
def test_each_platforms_library_exports_the_interface_alone(platform, library, passed, tmp_path):
    require("qemu-aarch64", "/usr/aarch64-linux-gnu/lib/libc.so.6")
    report = build(netkiln.load(tiny()), tmp_path, platform=platform, c_arrays=True)
    assert report.passed is passed and bool(report.not_run) == (passed is None)
    assert exports(tmp_path / library) == interface("variant")


def test_building_for_macos_leaves_the_working_folder_alone(tmp_path, monkeypatch):
    toolchain._version.cache_clear()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.o").write_text("mine")
    build(netkiln.load(tiny()), tmp_path / "net", platform="macos-arm64", target="neon-dot")
    assert (tmp_path / "a.o").read_text() == "mine"


def test_a_name_that_starts_as_a_keyword_does_loses_no_export(tmp_path):
    assert build(toys.color_classifier(), tmp_path, "static_net", target="portable").passed
    assert "static_net_crop_of" in exports(tmp_path / "lib" / "libstatic_net.so")


def test_the_library_for_windows_passes_its_selftest_under_wine(tmp_path):
    wine = wine_in(tmp_path / "wine")
    assert build(netkiln.load(tiny()), tmp_path, platform="windows-amd64", threads=2).passed is None
    assert exports(tmp_path / "bin" / "net.dll") == interface("variant")
    linked = "lib/net.lib", "-o", "bin/selftest.exe"
    run(*ZIG_FOR_WINDOWS, "-Iinclude", "-Isource", "source/programs/selftest.c", *linked, cwd=tmp_path)
    assert "PASSED" in run(*wine, "bin/selftest.exe", "source/test_vectors.bin", cwd=tmp_path).stdout


def test_a_library_with_other_weights_fails_the_build(tmp_path, monkeypatch):
    def spoilt(contents, right=shared.link_library):
        weights = contents.artifact.files["net_weights.bin"]
        return {path: data.replace(weights, bytes(len(weights))) for path, data in right(contents).items()}

    monkeypatch.setattr(shared, "link_library", spoilt)
    report = build(netkiln.load(tiny()), tmp_path, target="portable")
    assert report.passed is False and report.verification.passed and "differs" in report.package_check.finding


def test_another_systems_toolchain_makes_the_library_from_its_source(tmp_path):
    """As the Android NDK's does: clang, with a system's name and a target."""
    require("cmake", "clang", "aarch64-linux-gnu-gcc", "qemu-aarch64")
    build(netkiln.load(tiny()), tmp_path / "net", platform="macos-arm64", target="neon-dot")
    settings = {"SYSTEM_NAME": "Linux", "SYSTEM_PROCESSOR": "aarch64", "C_COMPILER": "clang"}
    settings |= {"C_COMPILER_TARGET": "aarch64-linux-gnu", "INSTALL_PREFIX": (prefix := tmp_path / "prefix")}
    run("cmake", "-S", tmp_path / "net", "-B", tmp_path / "out", *(f"-DCMAKE_{k}={v}" for k, v in settings.items()))
    run("cmake", "--build", tmp_path / "out", "--target", "install")
    assert exports(prefix / "lib" / "libnet.so") == interface()
    source, linked = tmp_path / "net" / "source", ("-lnet", "-lm", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib")
    run("aarch64-linux-gnu-gcc", "-I.", "programs/selftest.c", *linked, "-o", "selftest", cwd=source)
    assert "PASSED" in run("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "selftest", cwd=source).stdout
