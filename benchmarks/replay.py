"""Shows how the generated C differs from another commit's, and exits 1 if it does. Nothing is compiled.

Each side runs its own benchmarks/replay_cases.py on its own source, so modules may move between the two.
"""

import argparse
import difflib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path(__file__).parents[1]
_SOURCES = "src", "benchmarks"

# By case, and by path within its folder.
Folders = dict[str, dict[str, str]]


def emit(root: Path) -> str:
    command = [sys.executable, "-m", "benchmarks.replay_cases"]
    return subprocess.check_output(command, cwd=root, env=os.environ | {"PYTHONPATH": str(root / "src")}, text=True)


def emit_at(commit: str) -> str:
    """Kept in build/replay, by the commit's sources."""
    trees = _git("rev-parse", *(f"{commit}:{folder}" for folder in _SOURCES)).decode().split()
    kept = _ROOT / "build" / "replay" / f"{'-'.join(tree[:16] for tree in trees)}.json"
    if not kept.exists():
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["tar", "-x"], input=_git("archive", commit, *_SOURCES), cwd=folder, check=True)
            text = emit(Path(folder))
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.with_suffix(".partial").write_text(text)
        kept.with_suffix(".partial").replace(kept)
    return kept.read_text()


def differences(old: Folders, new: Folders) -> Iterator[str]:
    """A unified diff. A change that several folders share, as of a kernel, is shown once."""
    changes: dict[tuple[str, str | None, str | None], list[str]] = {}
    for case in old | new:
        before, after = old.get(case, {}), new.get(case, {})
        for path in sorted(before | after):
            if before.get(path) != after.get(path):
                changes.setdefault((path, before.get(path), after.get(path)), []).append(case)
    for (path, *texts), (case, *others) in changes.items():
        title = f"{case}/{path}{f' (and in {len(others)} more)' * bool(others)}"
        names = ("/dev/null" if text is None else title for text in texts)
        yield "".join(difflib.unified_diff(*((text or "").splitlines(keepends=True) for text in texts), *names))


def _git(*arguments: str) -> bytes:
    return subprocess.check_output(["git", *arguments], cwd=_ROOT)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default="HEAD", help="what the working tree is compared with")
    commit = parser.parse_args().commit
    try:
        _git("cat-file", "-e", f"{commit}:benchmarks/replay_cases.py")
        old, new = json.loads(emit_at(commit)), json.loads(emit(_ROOT))
    except subprocess.CalledProcessError as error:
        parser.exit(2, f"error: {commit} cannot be replayed: `{' '.join(error.cmd)}` failed\n")
    found = list(differences(old, new))
    sys.stdout.writelines(found)
    print(f"{len(found) or 'No'} files differ from {commit}, in {len(new)} folders.", file=sys.stderr)
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
