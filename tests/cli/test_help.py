import re
import shlex
from importlib import import_module

import pytest
from typer.main import get_command

import netkiln
from netkiln.cli import VERBS, app
from netkiln.cli.legacy import TOOLS, flags

from support import ROOT


def example_in(text):
    (line,) = re.findall(r"Example: netkiln (.*?)(?:\n\s*\n|\Z)", text, re.DOTALL)
    return shlex.split(line)


@pytest.mark.parametrize("verb", VERBS)
def test_a_verbs_help_has_an_example_that_it_accepts(cli, verb):
    first, *words = example_in(cli(verb, "--help").out)
    assert first == verb
    get_command(app).commands[verb].make_context(verb, words)


class Accepted(BaseException):
    pass


@pytest.mark.parametrize("tool", [name for name, *_ in TOOLS])
def test_so_has_each_verb_of_an_older_tool(cli, monkeypatch, tool):
    def parse_and_stop(*arguments):
        flags.parse(*arguments)
        raise Accepted

    for _, home, _ in TOOLS:
        monkeypatch.setattr(import_module(f"netkiln.cli.legacy.{home.partition('.')[0]}"), "parse", parse_and_stop)
    pending = [[tool]]
    for command in pending:
        text = cli(*command, "--help").out
        assert example_in(text)[: len(command)] == command
        with pytest.raises(Accepted):
            cli(*example_in(text))
        pending += [[*command, verb] for verbs in re.findall(r"verbs are (.*?)\.", text) for verb in verbs.split(", ")]


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("qu", {"quantize"}), ("check net.onnx --acc", {"--accumulate"}), ("build a --precision fp", {"fp32", "fp16"})],
)
def test_bash_completes_verbs_options_and_choices(cli, monkeypatch, typed, offered):
    monkeypatch.setenv("_NETKILN_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"netkiln {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert set(cli().out.split()) == offered


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish", "powershell"])
def test_each_shell_gets_a_script_that_calls_netkiln(cli, monkeypatch, shell):
    monkeypatch.setattr("shellingham.detect_shell", lambda: (shell, shell))
    assert re.search(rf"_NETKILN_COMPLETE\W+complete_{shell}", cli("--show-completion").out)


def test_the_reference_pages_list_every_verb_and_public_name():
    commands, python = ((ROOT / "docs/reference" / name).read_text("utf-8") for name in ("commands.md", "python.md"))
    assert [verb for verb in get_command(app).commands if f"`{verb}`" not in commands] == []
    assert [name for name in netkiln.__all__ if not re.search(rf"`{name}[`(]", python)] == []
