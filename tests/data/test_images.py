import numpy as np
import pytest
from PIL import Image

from netkiln.data.images import image_size, read_image
from netkiln.data.listing import find_images
from netkiln.errors import DataError

from support.toys import jpeg, noise, plain, save

GREY = noise(1)[..., 0]
AS_RGB = GREY[..., None].repeat(3, axis=2)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("grey.png", GREY, AS_RGB),
        ("deep.png", GREY.astype(np.uint16) * 257, AS_RGB),
        ("deep.pgm", GREY.astype(np.uint16) * 257, AS_RGB),
        ("float.tif", GREY.astype(np.float32) / 255, AS_RGB),
        ("alpha.PNG", np.dstack([noise(2), GREY * 0 + 255]), noise(2)),
        ("palette.png", Image.fromarray(plain("red")).quantize(), plain("red")),
        ("cmyk.tif", Image.fromarray(noise(3)).convert("CMYK"), noise(3)),
        ("caf\u00e9 \u732b.bmp", noise(4), noise(4)),
    ],
)
def test_every_kind_of_image_reads_as_rgb_bytes(tmp_path, name, content, expected):
    image = read_image(save(tmp_path / name, content))
    assert image.dtype == np.uint8
    np.testing.assert_array_equal(image, expected)


def test_a_cmyk_jpeg_keeps_its_colours(tmp_path):
    path = save(tmp_path / "print.jpg", Image.fromarray(plain((200, 40, 90))).convert("CMYK"))
    np.testing.assert_allclose(read_image(path), plain((200, 40, 90)), atol=3)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_exif_turns_the_image_upright(tmp_path, suffix, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save(tmp_path / f"turned.{suffix}", noise(0), exif=exif)
    upright = np.rot90(noise(0), turns)
    np.testing.assert_array_equal(read_image(path), upright)
    assert image_size(path) == upright.shape[1::-1]


def test_values_with_no_evident_white_are_stretched_for_the_eye(tmp_path):
    path = save(tmp_path / "dark.png", np.array([[7700, 7740, 7900]], np.uint16))
    assert read_image(path)[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "is empty"), (b"<html>", "is not an image"), (jpeg(noise(0, 64, 64))[:2000], "is truncated")],
)
def test_a_bad_image_is_named_with_its_cause(tmp_path, content, cause):
    with pytest.raises(DataError, match=f"bad.jpg {cause}"):
        read_image(save(tmp_path / "bad.jpg", content))


def test_a_folder_is_searched_without_its_clutter(tmp_path):
    wanted = [save(tmp_path / name, b"") for name in ("a.JPG", "deep/er/b.png")]
    for name in (".DS_Store", "Thumbs.db", "._a.JPG", "__MACOSX/a.jpg", "notes.txt"):
        save(tmp_path / name, b"")
    (tmp_path / "deep" / "circle").symlink_to(tmp_path)
    assert find_images(tmp_path) == wanted


@pytest.mark.parametrize(
    "line",
    [
        "val/a b.jpg",
        "val\\a b.jpg",
        "C:\\Users\\me\\set\\val\\a b.jpg",
        "/home/other/set/val/a b.jpg",
        '"val/a b.jpg"',
        "val/a b.jpg masks/a b.png",
        "val/a b.jpg\t7",
    ],
)
def test_a_list_finds_its_images_however_their_paths_are_written(tmp_path, line):
    wanted = save(tmp_path / "val" / "a b.jpg", b"")
    save(tmp_path / "a b.jpg", b"")
    assert find_images(save(tmp_path / "list.txt", f"\ufeff\r\n{line}\r\n\r\n")) == [wanted]


def test_a_missing_listed_image_is_not_replaced_by_a_namesake_above(tmp_path):
    save(tmp_path / "a.jpg", b"")
    (found,) = find_images(save(tmp_path / "lists" / "list.txt", "/elsewhere/val/a.jpg"))
    assert not found.exists()
