"""Paths that were written on another machine."""

import pytest

from netkiln.data.paths import locate


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.mark.parametrize("unrelated", ["data/notes.md", "sets/data/notes.md", "data/other/b.jpg"])
@pytest.mark.parametrize("name", ["a.jpg", "list.txt", "obj"])
def test_an_unrelated_folder_above_the_file_hides_nothing(tmp_path, unrelated, name):
    touch(tmp_path, "sets/mine/a.jpg", "sets/mine/list.txt", "sets/mine/obj/a.jpg", unrelated)
    assert locate(f"data/{name}", tmp_path / "sets/mine/obj.data") == tmp_path / "sets/mine" / name


@pytest.mark.parametrize("neighbour", ["data/obj/b.jpg", "sets/mine/data/obj/notes.md"])
def test_a_namesake_does_not_stand_in_for_a_photo_that_its_folder_lacks(tmp_path, neighbour):
    touch(tmp_path, "sets/mine/a.jpg", neighbour)
    assert locate("data/obj/a.jpg", tmp_path / "sets/mine/list.txt") is None
