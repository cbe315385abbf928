"""The docs' links lead somewhere, and their examples run, on small stand-ins for the files that they name."""

import re
import shlex
import shutil

import pytest
import typer

from netkiln.cli import app
from netkiln.formats.tensorflow import conversion, worker

from support import ROOT
from support.pages import commands, run_command, shortened
from support.stand_ins import names_for, write_files_for

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# test_tutorials.py runs the rest.
MANUAL = [page for page in PAGES if page.parent.name != "tutorials"]
# Their flags are checked, and they are not run.
NEEDS_A_DEVICE = re.compile(r"--engine cuda|\"cuda\"|camera:|rtsp:|rpicam-vid|torchrun|--install-completion")
INSTALLS_OR_MEASURES = re.compile(r"(pip|npm) install|make (demo|test|bench)|python -m benchmarks|\. \.venv")
# test_examples.py, test_npm.py, test_ros2.py and test_ncsdk_networks.py run these on networks that fit them.
RUN_ELSEWHERE = re.compile(
    r"http\.server|--name (detector|classifier)|-S examples|out/(camera|detect)|ros2|rosdep|colcon|setup\.sh"
    r"|ssd_pred_metric|--tf-ssd-config"
)
# Examples of training are alternatives, so each finds its folder empty.
NEW_RUNS = {
    r"netkiln.train\b.*\brun\b": "run",
    r"darknet detector train (?!.*backup/)": "backup",
    r"netkiln n2d2 .*-learn": "weights_validation",
}


def blocks(page):
    return re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_use_flags_that_exist(page):
    verbs = typer.main.get_command(app).commands
    for words in (words for kind, block in blocks(page) if kind == "sh" for words in commands(block)):
        verb, *rest = words[words.index("netkiln") + 1 :] if "netkiln" in words else [None]
        if verb in verbs and not verbs[verb].context_settings.get("ignore_unknown_options"):
            known = {flag for option in verbs[verb].params for flag in (*option.opts, *option.secondary_opts)}
            assert {word for word in rest if word.startswith("--")} <= known | {"--help", "--debug"}, words


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in MANUAL if blocks(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # TensorFlow starts once, and not for each example.
    monkeypatch.setattr(conversion, "run_worker", worker.serve)
    write_files_for(page.stem, tmp_path)
    names = names_for(page.stem)
    for kind, block in blocks(page):
        for example in [block] if kind == "python" else map(shlex.join, commands(block)):
            if NEEDS_A_DEVICE.search(example) or INSTALLS_OR_MEASURES.match(example) or not example:
                continue
            if RUN_ELSEWHERE.search(example):
                continue
            for starts_a_run, folder in NEW_RUNS.items():
                if re.search(starts_a_run, example) and "resume" not in example:
                    shutil.rmtree(folder, ignore_errors=True)
            if kind == "python":
                exec(shortened(example), names)
            else:
                run_command(shlex.split(shortened(example)), cli, monkeypatch)
