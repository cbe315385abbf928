import numpy as np
import pytest
from PIL import Image

from netkiln.data.datasets import open_dataset
from netkiln.errors import DataError

from support.toys import noise, save, stripes

MASK = stripes(0, 1, 2)
PHOTO = noise(0, 12, 8)


def with_palette(indices, colors):
    image = Image.fromarray(indices)
    image.putpalette([channel for color in colors for channel in color])
    return image


def in_colors(mask, *colors):
    return np.array(colors, np.uint8)[mask]


def one_pair(root, mask, name="a.png", **files):
    save(root / "images" / "a.jpg", PHOTO)
    save(root / "masks" / name, mask)
    for stem, text in files.items():
        save(root / stem.replace("_txt", ".txt").replace("_csv", ".csv"), text)
    return open_dataset(root)


def masks_of(dataset):
    truths = [sample.read()[1] for sample in dataset.samples]
    assert not [finding for truth in truths for finding in truth.findings]
    return [truth.mask.tolist() for truth in truths]


@pytest.mark.parametrize("names", [{}, {"classes_txt": "soil\nweed\ncrop"}])
@pytest.mark.parametrize(
    "stored",
    [
        MASK,
        MASK.astype(np.uint16),
        np.dstack([MASK] * 3),
        np.dstack([MASK] * 3 + [np.full_like(MASK, 255)]),
        with_palette(MASK, [(9, 0, 0), (0, 99, 0), (0, 0, 200)]),
        with_palette(MASK, [(0, 0, 0), (128, 128, 128), (255, 255, 255)]),
        with_palette(stripes(2, 0, 1), [(1, 1, 1), (2, 2, 2), (0, 0, 0)]),
        in_colors(MASK, (0, 0, 0), (128, 0, 0), (0, 128, 0)),
    ],
    ids=["grey", "16-bit", "grey as RGB", "RGBA", "palette", "grey ramp", "optimised grey", "VOC colours"],
)
def test_every_way_to_save_a_mask_gives_the_same_classes(tmp_path, stored, names):
    dataset = one_pair(tmp_path, stored, **names)
    assert len(dataset.classes) == 3
    assert masks_of(dataset) == [MASK.tolist()]


@pytest.mark.parametrize("names", [{}, {"classes_txt": "person"}, {"classes_txt": "background\nperson"}])
@pytest.mark.parametrize(
    "stored",
    [
        stripes(0, 255),
        stripes(0, 1),
        stripes(0, 1).astype(bool),
        stripes(0, 1).astype(np.uint16) * 65535,
        np.dstack([stripes(0, 255)] * 3),
        with_palette(stripes(1, 0), [(255, 255, 255), (0, 0, 0)]),
        in_colors(stripes(0, 1), (0, 0, 0), (255, 0, 255)),
        in_colors(stripes(0, 1), (0, 0, 0, 0), (0, 0, 0, 255)),
        in_colors(stripes(0, 1), (255, 0, 0, 0), (255, 0, 0, 255)),
        in_colors(stripes(0, 1), (255, 0), (255, 255)),
    ],
)
def test_every_way_to_save_a_two_class_mask_gives_0_and_1(tmp_path, stored, names):
    dataset = one_pair(tmp_path, stored, **names)
    assert len(dataset.classes) == 2
    assert masks_of(dataset) == [stripes(0, 1).tolist()]


def test_a_two_class_mask_survives_jpeg(tmp_path):
    rows, columns = np.ogrid[:64, :64]
    disc = np.hypot(rows - 30, columns - 30) < 20
    save(tmp_path / "images" / "a.jpg", noise(0, 64, 64))
    save(tmp_path / "masks" / "a.jpg", disc.astype(np.uint8) * 255)
    assert masks_of(open_dataset(tmp_path)) == [disc.astype(int).tolist()]


def test_a_white_class_in_a_palette_of_colours_is_not_ignored(tmp_path):
    colors = [(0, 0, 0), (255, 255, 255), (200, 0, 0)]
    save(tmp_path / "images" / "b.jpg", PHOTO)
    save(tmp_path / "masks" / "b.png", with_palette(stripes(0, 1), colors))
    assert masks_of(one_pair(tmp_path, with_palette(MASK, colors))) == [MASK.tolist(), stripes(0, 1).tolist()]


def test_255_beside_the_class_1_is_ignored_though_one_mask_lacks_that_class(tmp_path):
    for name, values in zip("abcd", [(0, 1, 255), (0, 0, 255), (0, 1, 1), (1, 0, 0)], strict=True):
        save(tmp_path / "images" / f"{name}.jpg", PHOTO)
        save(tmp_path / "masks" / f"{name}.png", stripes(*values))
    rows = [mask[0][::4] for mask in masks_of(open_dataset(tmp_path))]
    assert rows == [[0, 1, -1], [0, 0, -1], [0, 1, 1], [1, 0, 0]]


def test_255_beside_other_classes_and_a_void_class_are_ignored(tmp_path):
    dataset = one_pair(tmp_path, stripes(0, 1, 2, 255), classes_txt="void\nroad\ncar")
    assert (dataset.classes.names, dataset.classes.ids) == (("road", "car"), (1, 2))
    assert masks_of(dataset)[0][0][::3] == [-1, 0, 1, -1]


@pytest.mark.parametrize(
    "table",
    [
        {"class_dict_csv": 'name,r,g,b\r\nsky, 9, 9, 9\r\n"road",200,0,50\r\ncar 2,0,70,0'},
        {"class_dict_csv": "Colours\n;b;name;r;g;note\n;9.0;sky;9;9;x\n;50;road;200;0;x\n;0;car 2;0;70;x\n;;;;;"},
        {"label_colors_txt": "9 9 9\tsky\n200 0 50\troad\n0 70 0\tcar 2\n"},
        {"labelmap_txt": "# label:color_rgb:parts:actions\nsky:9,9,9::\nroad:200,0,50::\ncar 2:0,70,0::\n"},
    ],
)
def test_a_table_gives_colours_their_classes_even_in_an_all_grey_mask(tmp_path, table):
    save(tmp_path / "images" / "b.jpg", PHOTO)
    save(tmp_path / "masks" / "b.png", in_colors(stripes(0), (9, 9, 9)))
    dataset = one_pair(tmp_path, in_colors(MASK, (9, 9, 9), (200, 0, 50), (0, 70, 0)), **table)
    assert dataset.classes.names == ("sky", "road", "car 2")
    assert masks_of(dataset) == [MASK.tolist(), stripes(0).tolist()]


def test_index_masks_stay_indices_beside_a_table_of_colours(tmp_path):
    dataset = one_pair(tmp_path, MASK, class_dict_csv="a,9,9,9\nb,200,0,50\nc,0,0,0")
    assert masks_of(dataset) == [MASK.tolist()]


def test_a_tables_ids_say_what_index_masks_hold(tmp_path):
    table = "id,name,r,g,b\n3,car,9,9,9\n1,sky,200,0,50\n2,road,0,70,0"
    dataset = one_pair(tmp_path, stripes(3, 1, 2), class_dict_csv=table)
    assert dataset.classes.names == ("car", "sky", "road") and masks_of(dataset) == [stripes(0, 1, 2).tolist()]
    with pytest.raises(DataError, match="line 4 has the id '1'"):
        one_pair(tmp_path, stripes(3, 1, 2), class_dict_csv=table.replace("2,road", "1,road"))


def test_grey_levels_need_a_table_too(tmp_path):
    with pytest.raises(DataError, match=r"greys \[0, 128, 255\]"):
        one_pair(tmp_path, stripes(0, 128, 255))
    dataset = one_pair(tmp_path, stripes(0, 128, 255), class_dict_csv="a,0,0,0\nb,128,128,128\nc,255,255,255")
    assert masks_of(dataset) == [MASK.tolist()]


def test_colours_without_a_table_are_not_guessed(tmp_path):
    with pytest.raises(DataError, match=r"(?s)a\.png is a mask in RGB colours.*class_dict\.csv"):
        one_pair(tmp_path, in_colors(MASK, (9, 9, 9), (200, 0, 50), (0, 70, 0)))


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}/a.jpg", "{}annot/a.png"),
        ("{}/img/a.JPG", "{}/lbl/a.PNG"),
        ("images/{}/a.jpg", "annotations/{}/a.png"),
        ("{}_images/a.jpg", "{}_masks/a_mask.png"),
        ("{}/a.jpg", "{}_labels/a_L.png"),
        ("{}/a.jpg", "{}/a_mask.png"),
        ("set/{}/photos/a.jpg", "set/{}/gt/a.png"),
    ],
)
def test_images_find_their_masks_in_the_usual_folders(tmp_path, image, mask):
    for split, values in (("train", (0, 1, 2)), ("valid", (2, 1, 0))):
        save(tmp_path / image.format(split), PHOTO)
        save(tmp_path / mask.format(split), stripes(*values))
        save((tmp_path / mask.format(split)).with_name("Thumbs.db"), b"x")
    assert open_dataset(tmp_path).splits == ("train", "val")
    assert masks_of(open_dataset(tmp_path, "validation")) == [stripes(2, 1, 0).tolist()]


def test_a_split_folder_stands_for_that_split(tmp_path):
    for split in ("train", "val"):
        save(tmp_path / split / "a.jpg", PHOTO)
        save(tmp_path / f"{split}annot" / "a.png", MASK)
    assert [sample.path for sample in open_dataset(tmp_path / "val").samples] == [tmp_path / "val" / "a.jpg"]


def test_a_segnet_list_from_another_machine(tmp_path):
    save(tmp_path / "p" / "a 1.jpg", PHOTO)
    save(tmp_path / "q" / "other.png", MASK)
    listed = save(tmp_path / "test.txt", "\ufeff/SegNet/CamVid/p/a 1.jpg\tD:\\CamVid\\q\\other.png\r\n\r\n")
    for path in (listed, tmp_path):
        assert masks_of(open_dataset(path, "test")) == [MASK.tolist()]


@pytest.mark.parametrize(("ending", "values"), [("labelIds", (7, 26, 4)), ("labelTrainIds", (0, 13, 255))])
def test_cityscapes_as_downloaded(tmp_path, ending, values):
    images = tmp_path / "leftImg8bit_trainvaltest" / "leftImg8bit" / "val" / "ulm"
    labels = tmp_path / "gtFine_trainvaltest" / "gtFine" / "val" / "ulm"
    save(images / "ulm_000000_000019_leftImg8bit.png", PHOTO)
    save(labels / f"ulm_000000_000019_gtFine_{ending}.png", stripes(*values))
    save(labels / "ulm_000000_000019_gtFine_color.png", PHOTO)
    dataset = open_dataset(tmp_path, "val")
    road, car, void = masks_of(dataset)[0][0][::4]
    assert (dataset.classes.names[road], dataset.classes.names[car], void) == ("road", "car", -1)


def test_voc_masks_inside_the_devkit(tmp_path):
    root = tmp_path / "VOCdevkit" / "VOC2012"
    for name in ("a", "unsegmented"):
        save(root / "JPEGImages" / f"{name}.jpg", PHOTO)
    colors = [(index, 0, 7) for index in range(256)]
    save(root / "SegmentationClass" / "a.png", with_palette(stripes(0, 15, 255), colors))
    save(root / "ImageSets" / "Segmentation" / "val.txt", "a\n")
    dataset = open_dataset(tmp_path, "val", "segment")
    assert (dataset.classes.names[15], dataset.findings) == ("person", ())
    assert masks_of(dataset)[0][0][::4] == [0, 15, -1]


def test_bonnets_label_map_is_one_lookup(tmp_path):
    save(tmp_path / "dataset" / "valid" / "img" / "a.jpg", PHOTO)
    save(tmp_path / "dataset" / "valid" / "img" / "remap" / "a.jpg", PHOTO)
    save(tmp_path / "dataset" / "valid" / "lbl" / "a.png", stripes(100, 1, 2))
    text = "data_dir: /cache/dataset\nlabel_map: {100: soil, 1: weed, 2: crop}\nlabel_remap: {100: 1, 1: 2, 2: 0}\n"
    text += "color_map: {100: [1, 2, 3], 1: [0, 0, 255], 2: [0, 255, 0]}"
    dataset = open_dataset(save(tmp_path / "data.yaml", text))
    assert (dataset.classes.names, dataset.classes.colors[2]) == (("crop", "soil", "weed"), (255, 0, 0))
    assert masks_of(dataset) == [stripes(1, 2, 0).tolist()]
