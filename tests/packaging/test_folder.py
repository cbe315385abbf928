"""The generated folder, used as a C or C++ programmer would."""

import json
import re
import subprocess

import numpy as np
import pytest

import netkiln
from netkiln import zoo
from netkiln.compiler import make_plan
from netkiln.compiler.emit import emit_artifact
from netkiln.compiler.targets import TARGETS
from netkiln.errors import OutputError
from netkiln.formats import ReadOptions
from netkiln.packaging.folder import emit_folder

from support import contents, require, toys
from support.compiling import fixed_addresses, make_test, run
from support.onnx_text import onnx_model, run_onnx, saved, weights
from support.small_networks import mobile_model, photos, tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::netkiln.errors.NetkilnWarning")]

TWO_MODELS = """
#include <cstdio>
#include "first.h"
#include "second_pool.h"

alignas(FIRST_ARENA_ALIGNMENT) static unsigned char arena[FIRST_ARENA_BYTES + SECOND_ARENA_BYTES];

int main() {
    static float input[FIRST_INPUT0_COUNT], a[FIRST_OUTPUT0_COUNT], b[SECOND_OUTPUT0_COUNT];
    for (float &value : input) value = 1;
    second_pool pool;
    if (first_run(arena + 1, nullptr, input, a) != FIRST_BAD_ARENA || second_pool_start(&pool, 2)) return 1;
    if (first_run(arena, nullptr, input, a) || second_run(arena, &pool.threads, input, b)) return 1;
    second_pool_stop(&pool);
    for (unsigned i = 0; i < FIRST_OUTPUT0_COUNT; i++) std::printf("%.7f %.7f\\n", a[i], b[i]);
}
"""
PARENT = """
cmake_minimum_required(VERSION 3.16)
project(parent C CXX)
add_subdirectory(first)
add_subdirectory(second)
add_executable(main main.cpp)
target_compile_options(main PRIVATE -Wall -Wextra -Werror)
target_link_libraries(main first second_pool)
"""


def test_two_models_link_into_one_cpp_program_through_cmake(tmp_path):
    require("cmake", "c++")
    netkiln.build(netkiln.load(tiny(1)), tmp_path / "first", name="first")
    netkiln.build(netkiln.load(tiny(2)), tmp_path / "second", name="second", threads=2, c_arrays=True)
    (tmp_path / "main.cpp").write_text(TWO_MODELS)
    (tmp_path / "CMakeLists.txt").write_text(PARENT)
    run("cmake", "-S", tmp_path, "-B", tmp_path / "out", "-DCMAKE_BUILD_TYPE=Debug")
    run("cmake", "--build", tmp_path / "out")
    expected = [run_onnx(tiny(seed), np.ones((1, 3, 6, 6), np.float32))[0].ravel() for seed in (1, 2)]
    np.testing.assert_allclose(np.loadtxt(run(tmp_path / "out" / "main").stdout.splitlines()).T, expected, atol=1e-5)


def test_the_library_has_no_mutable_state_and_exports_only_its_own_name(tmp_path):
    require("objdump")
    netkiln.build(toys.color_segmenter(blur=3), tmp_path, name="paint")
    make_test(tmp_path)
    symbols = run("objdump", "-t", "libpaint.a", cwd=tmp_path).stdout
    assert not re.search(r" O (\.bss|\.data(?!\.rel\.ro)|\*COM\*)", symbols)
    exported = re.findall(r"^\w+ g .* (\w+)$", symbols, re.M)
    assert "paint_run" in exported and all(name.startswith("paint_") for name in exported)
    assert not re.search(r"\*UND\*.* (malloc|calloc|printf|pthread_\w+)$", symbols, re.M)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_link_time_optimisation_finds_the_weights(compiler, tmp_path):
    require(compiler, "cmake")
    netkiln.build(netkiln.load(tiny()), tmp_path, name="net", target="portable")
    make_test(tmp_path, f"CC={compiler}", "CFLAGS=-O1 -flto")
    run(compiler, "-flto", "-I..", "selftest.c", "../libnet.a", "-lm", cwd=tmp_path / "programs")
    options = f"-DCMAKE_C_COMPILER={compiler}", "-DCMAKE_INTERPROCEDURAL_OPTIMIZATION=ON"
    run("cmake", "-S", tmp_path, "-B", tmp_path / "out", *options)
    run("cmake", "--build", tmp_path / "out", "--target", "selftest")
    assert "PASSED" in run(tmp_path / "out" / "selftest", cwd=tmp_path).stdout


def test_large_weights_become_strings_that_compile_quickly(tmp_path):
    proto = onnx_model((1, 600), "y = MatMul(x, w)", w=weights(600, 500))
    assert netkiln.build(netkiln.load(proto), tmp_path, name="net", optimize="size", target="portable").passed
    assert not (tmp_path / "net_weights.bin").exists()
    make_test(tmp_path, "CFLAGS=-O0 -Wall -Wextra -pedantic -Werror")


def test_seeded_weights_are_owned_up_to_in_the_header_and_readme():
    models = {True: zoo.create("unet-1", ReadOptions(size=(16, 16)), pretrained=False), False: netkiln.load(tiny())}
    for is_seeded, model in models.items():
        files = emit_folder(emit_artifact(make_plan(model, TARGETS["portable"]), "net"), [], 0)
        assert [b"seeded, not trained" in files[name][:300] for name in ("net.h", "README.md")] == [is_seeded] * 2


def test_the_same_model_gives_the_same_bytes(tmp_path):
    for folder in "ab":
        netkiln.build(netkiln.load(tiny()), tmp_path / folder, target="portable")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_make_test_fails_on_wrong_weights(tmp_path):
    netkiln.build(netkiln.load(tiny()), tmp_path, name="net")
    stored = np.fromfile(tmp_path / "net_weights.bin", np.float32)
    (stored * np.float32(1.001)).tofile(tmp_path / "net_weights.bin")
    result = subprocess.run(["make", "-s", "test"], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode and "FAILED" in result.stdout


def test_only_netkilns_own_files_are_replaced(tmp_path):
    model = netkiln.load(tiny())
    netkiln.build(model, tmp_path, name="old")
    toys.save(tmp_path / "notes.txt", "mine")
    netkiln.build(model, tmp_path, name="new")
    assert not (tmp_path / "old.c").exists() and (tmp_path / "notes.txt").read_text() == "mine"
    toys.save(tmp_path / "Makefile", "mine")
    before = contents(tmp_path)
    with pytest.raises(OutputError, match="Makefile"):
        netkiln.build(model, tmp_path, name="new")
    assert contents(tmp_path) == before
    netkiln.build(model, tmp_path, name="new", force=True)
    assert "Generated by netkiln" in (tmp_path / "Makefile").read_text()


def test_the_tensor_demo_prints_an_outputs_name_as_text(tmp_path):
    proto = tiny()
    proto.graph.output[0].name = proto.graph.node[1].output[0] = '"%n" */\n\x1b[2J'
    netkiln.build(netkiln.load(proto), tmp_path, target="portable")
    run("make", "-s", "demo", "CFLAGS=-O0 -Wall -Wextra -Werror", cwd=tmp_path)
    assert run("./demo", cwd=tmp_path).stdout.startswith('"%n" _/__[2J: ')


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_a_file_of_weights_that_was_cut_short_does_not_assemble(compiler, tmp_path):
    require(compiler)
    netkiln.build(netkiln.load(tiny()), tmp_path, name="net", target="portable")
    run(compiler, "-c", "net_weights.c", cwd=tmp_path)
    (tmp_path / "net_weights.bin").write_bytes((tmp_path / "net_weights.bin").read_bytes()[:-1])
    assert subprocess.run([compiler, "-c", "net_weights.c"], cwd=tmp_path, capture_output=True).returncode


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_dump_from_the_folders_own_program_is_checked_layer_by_layer(precision, cli, tmp_path):
    model = mobile_model(precision)
    model.save(tmp_path / "net.onnx")
    folder = netkiln.build(model, tmp_path / "c", photos(1)[1], target="portable").folder
    run("make", "-s", "layers", "CFLAGS=-O0", cwd=folder)
    (tmp_path / "dump").mkdir()
    run("./layers", "--dump", tmp_path / "dump", cwd=folder)
    report = json.loads(cli("check", tmp_path / "net.onnx", "--against-dump", tmp_path / "dump", "--json").out)
    assert report["passed"] and len(list((tmp_path / "dump").iterdir())) >= 8

    (path,) = (tmp_path / "dump").glob("g*.npy")
    np.save(path, np.load(path)[:, ::-1])
    report = json.loads(cli("check", tmp_path / "net.onnx", "--against-dump", tmp_path / "dump", "--json").out)
    assert report["passed"] is False


def test_make_test_scores_labelled_photos_for_each_task(tmp_path):
    for index, color in enumerate(["red", "green", "blue", "blue"]):
        toys.save(
            tmp_path / "classes" / ("red" if index == 3 else color) / f"{index}.png", toys.plain(color, 10 + index)
        )
    toys.save(tmp_path / "masks" / "images" / "a.png", toys.painted(toys.stripes(0, 1, 2, 2)))
    toys.save(tmp_path / "masks" / "masks" / "a.png", toys.stripes(0, 1, 2, 0))
    toys.save(tmp_path / "boxes" / "JPEGImages" / "a.jpg", toys.jpeg(toys.noise(0, 32, 32)))
    truth = toys.voc_xml(("cat", 2, 2, 14, 14), ("dog", 20, 20, 30, 30), size=(32, 32))
    toys.save(tmp_path / "boxes" / "Annotations" / "a.xml", truth)
    found = [(0, 0.9, 1, 1, 14, 14), (0, 0.8, 20, 20, 30, 30), (1, 0.7, 0, 20, 8, 30), (1, 0.6, 20, 0, 30, 8)]
    cases = [
        (toys.color_classifier(), "classes", 4, "top-1 accuracy 0.7500"),
        (toys.color_segmenter(labels=()), "masks", 1, "pixel accuracy 0.7500"),
        (toys.fixed_detector(found, ("cat", "dog")), "boxes", 1, "recall 0.5000, precision 0.2500"),
    ]
    for model, data, count, expected in cases:
        folder = netkiln.build(
            model, tmp_path / f"{data}.c", data=tmp_path / data, test_vectors=count, target="portable"
        ).folder
        assert expected in make_test(folder, "CFLAGS=-O1 -Wall -Wextra -Werror").stdout


def test_thread_sanitizer_finds_nothing_in_the_pool(tmp_path):
    require("clang")
    model = mobile_model()
    netkiln.build(model, tmp_path, threads=3, optimize="size", target="portable")
    run("make", "-s", "layers", "CC=clang", "CFLAGS=-O1 -g -fsanitize=thread", cwd=tmp_path)
    assert "in all" in run(*fixed_addresses(), "./layers", cwd=tmp_path).stdout


def test_tuning_is_kept_and_gives_the_same_folder_again(cli, tmp_path):
    source = saved(tiny(), tmp_path / "net.onnx")
    assert cli("build", source, "--tune", "-o", tmp_path / "a").code == 0
    kept = json.loads((tmp_path / "a" / "tuning.json").read_text())
    assert cli("build", source, "--tuning", tmp_path / "a" / "tuning.json", "-o", tmp_path / "b").code == 0
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    report = netkiln.build(
        netkiln.load(source), tmp_path / "c", [weights(1, 3, 6, 6)], tuning=tmp_path / "a" / "tuning.json"
    )
    assert all(name.startswith(report.plan.steps[0].call.variant) for name in kept["choices"].values())
    outcome = cli(
        "build", source, "--tuning", tmp_path / "a" / "tuning.json", "--target", "cortex-m4", "-o", tmp_path / "d"
    )
    assert outcome.code == 2 and "was tuned for" in outcome.err
