"""The command lines of SegNet's scripts, on a network whose class N is a pixel's brightest channel, counted in BGR."""

import signal
from pathlib import Path

import cv2
import numpy as np
import pytest

from netkiln.data.images import read_image

from support import caffe
from support.caffe import conv, layer
from support.toys import painted, save, stripes

COLOURS = np.array([[200, 10, 10], [0, 120, 250], [90, 200, 0]], np.uint8)
MASK = 2 - stripes(0, 1, 2)
LISTED = 'dense_image_data_param { source: "/SegNet/CamVid/test.txt" batch_size: 8 }'
FILES = "--model net.prototxt --weights net.caffemodel --colours camvid.png"


@pytest.fixture
def segnet(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(Path("camvid.png"), np.resize(COLOURS, (1, 256, 3)))
    for number in range(3):
        save(Path(f"CamVid/test/{number}.png"), painted(2 - MASK))
        # The first row is void, and the second is labelled as class 0.
        save(Path(f"CamVid/testannot/{number}.png"), np.vstack([MASK[:1] * 0 + 3, MASK[:1] * 0, MASK[2:]]))
    rows = (f"/SegNet/CamVid/test/{n}.png /SegNet/CamVid/testannot/{n}.png\n" for n in range(3))
    save(Path("CamVid/test.txt"), "".join(rows))

    def run(line, start=None, middle="", end=None):
        start = start or layer("DenseImageData", "data", "", LISTED, "data label")
        text = start + middle + conv("conv", "data", 3, "kernel_size: 1") + (end or layer("Softmax", "prob", "conv"))
        caffe.save(Path(), text, {"conv": [np.eye(3).reshape(3, 3, 1, 1) / 50, np.zeros(3)]})
        return cli("segnet", *line.split())

    return run


def test_the_test_script_draws_and_scores_the_first_images(segnet):
    result = segnet(f"/SegNet/Scripts/test_segmentation_camvid.py {FILES} --iter 2")
    assert result.out.count("Processed: ") == 2 and result.out.endswith("Success!\n"), result.err
    assert np.array_equal(read_image("segnet_results/1_segnet_segmentation.png"), COLOURS[MASK])
    assert not read_image("segnet_results/1_segnet_truth.png")[0].any()
    assert f"Pixel accuracy    {1 - 2 / 3 / (len(MASK) - 1):.3f}" in result.out
    save(Path("CamVid/test/2.png"), b"broken")
    assert "--skip-bad" in segnet(f"test {FILES}").err and segnet(f"test {FILES} --skip-bad").code == 0
    assert "is no table of colours" in segnet(f"test {FILES} --colours CamVid/test/0.png").err
    save(Path("CamVid/testannot/0.png"), b"broken")
    assert "no image can be scored, out of 1" in segnet(f"test {FILES} --iter 1 --skip-bad").err


@pytest.mark.slow
def test_the_bayesian_script_takes_a_sample_for_each_of_the_batch(segnet):
    dropout = layer("Dropout", "drop", "data", "dropout_param { sample_weights_test: true dropout_ratio: 0.1 }", "data")
    result = segnet(f"test_bayesian_segnet.py {FILES} --data CamVid/test.txt", middle=dropout)
    assert "--samples 8" in result.err and result.out.count("Processed: ") == 3
    assert np.array_equal(read_image("segnet_results/0_segnet_segmentation.png"), COLOURS[MASK])
    # A pixel is certain where none of its 8 samples was dropped.
    uncertainty = read_image("segnet_results/0_segnet_uncertainty.png")
    assert uncertainty.min() == 0 and (uncertainty == 255).mean() == pytest.approx(0.9**8, abs=0.2)


@pytest.mark.slow
def test_the_webcam_script_gives_a_deploy_file_bgr_and_draws_in_its_colours(segnet, monkeypatch):
    writer = cv2.VideoWriter("clip.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 10, (128, 128))
    for _ in range(2):
        writer.write(np.full((128, 128, 3), (250, 0, 0), np.uint8))
    writer.release()
    end = layer("ArgMax", "argmax", "conv", "argmax_param { axis: 1 }")
    result = segnet(f"webcam_demo.py {FILES} --video clip.mp4 --output out.mp4", caffe.data(1, 3, 8, 12), end=end)
    assert result.out.count(": 0 100.0%") == 2, result.err
    pixel = cv2.VideoCapture("out.mp4").read()[1][8, 64, ::-1]
    assert pixel == pytest.approx(0.45 * np.array([0, 0, 250]) + 0.55 * COLOURS[0], abs=12)
    # A service manager's stop keeps what there is.
    monkeypatch.setattr("netkiln.running.views._lines", lambda _: signal.raise_signal(signal.SIGTERM))
    result = segnet(f"webcam {FILES} --video clip.mp4 --output out.mp4", caffe.data(1, 3, 8, 12), end=end)
    assert result.code == 130 and cv2.VideoCapture("out.unfinished.mp4").read()[0]
