import pytest

from netkiln.errors import NetkilnError, OutputError
from netkiln.files import FileNames, safe_stem, writing
from netkiln.text import read_names, read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(encoding, ending, tmp_path):
    (tmp_path / "names").write_bytes(f"café {ending}{ending}dog".encode(encoding))
    assert read_names(tmp_path / "names") == ("café", "dog")


def test_names_from_a_spreadsheet_or_from_joined_files(tmp_path):
    (tmp_path / "names").write_text('"tench, Tinca"\n\ufeffdog\n"7"" record"\n"a" or "b"\n', encoding="utf-8")
    assert read_names(tmp_path / "names") == ("tench, Tinca", "dog", '7" record', '"a" or "b"')


def test_a_binary_file_is_not_taken_for_text(tmp_path):
    (tmp_path / "weights").write_bytes(bytes(8))
    with pytest.raises(NetkilnError, match="weights is not a text file"):
        read_text(tmp_path / "weights")


def test_a_write_that_fails_leaves_the_earlier_file_and_nothing_else(tmp_path):
    (path := tmp_path / "result").write_text("whole")
    with pytest.raises(OutputError, match="No space"), writing(path, force=True) as partial:
        partial.write_text("ha")
        raise OSError(28, "No space left on device")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["whole"]


def test_no_two_file_names_are_alike_even_where_case_does_not_count():
    free = FileNames(["Taken"])
    stems = "taken", "cat", "Cat", "cat", "val/cat", "層" * 100, "層" * 101
    short = "層" * 66  # 198 bytes
    assert list(map(free.take, stems)) == ["taken-2", "cat", "Cat-2", "cat-3", "val/cat", short, f"{short}-2"]
    assert [free.take("cat", ".png") for _ in range(2)] == ["cat.png", "cat-2.png"]


def test_a_name_from_data_stays_in_its_folder_and_is_no_device():
    assert list(map(safe_stem, ["../a\\b:c", "AUX.1", "tv monitor", "\ud800"])) == [
        ".._a_b_c",
        "AUX_.1",
        "tv monitor",
        "_",
    ]
