import io
import json
import re
import signal
import struct
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from netkiln.cli.legacy.darknet import demo
from netkiln.data.mjpeg import split_jpegs

from support.cameras import camera, endless, free_port, mjpeg, viewer
from support.detectors import small_detector
from support.toys import plain, save

# Four cells of 16 pixels. A red cell holds a `fire` of 12x8 pixels, and a blue one a `smoke`.
FIRE = """[net] width=32 height=32 channels=3
[local_avgpool] size=16 stride=16 padding=0
[convolutional] filters=7 size=1 activation=linear
[yolo] classes=2 num=1 anchors=12,8"""
MODEL = "fire.data fire.cfg fire_best.weights"
RED_SCORE = (1 / (1 + np.exp(-2.0))) ** 2


def write_weights(path, *arrays):
    values = np.concatenate([np.ravel(array) for array in arrays]).astype("<f4")
    Path(path).write_bytes(struct.pack("<3iQ", 0, 2, 5, 0) + values.tobytes())


def picture(red=None, blue=None):
    """64x64, with coloured quarters at these (row, column)."""
    rgb = plain((0, 0, 0), 64, 64).copy()
    for channel, cell in ((0, red), (2, blue)):
        if cell:
            rgb[32 * cell[0] : 32 * cell[0] + 32, 32 * cell[1] : 32 * cell[1] + 32, channel] = 255
    return rgb


@pytest.fixture
def darknet(cli, tmp_path, monkeypatch):
    """Runs a line in a project whose detector's answers follow from arithmetic."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("netkiln.jobs.cache_folder", lambda: tmp_path / "cache")
    save(Path("fire.cfg"), "\n".join(FIRE.split()))
    kernel = np.zeros((7, 3))
    kernel[4:] = [[22, 0, 22], [22, 0, 0], [0, 0, 21]]
    write_weights("fire_best.weights", [0, 0, 0, 0, -20, -20, -20], kernel)
    save(Path("fire.names"), "fire\nsmoke\n")
    save(Path("fire.data"), "classes = 2\ntrain = fire_train.txt\nvalid = fire_train.txt\nnames = fire.names\n")
    save(Path("obj/a_1.png"), picture(red=(0, 1), blue=(1, 0)))
    save(Path("obj/b_2.png"), picture(red=(1, 1)))
    # a: both boxes are right. b: the truth is 2/3 as wide as the box found, and there is one more that is missed.
    save(Path("obj/a_1.txt"), "0 0.75 0.25 0.375 0.25\n1 0.25 0.75 0.375 0.25\n")
    save(Path("obj/b_2.txt"), "0 0.75 0.75 0.25 0.25\n0 0.2 0.2 0.1 0.1\n")
    save(Path("fire_train.txt"), "obj/a_1.png\nobj/b_2.png\n")

    def run(line, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return cli("darknet", *line.split())

    return run


@pytest.mark.slow
def test_paths_on_stdin_give_darknets_lines_and_json(darknet):
    line = f"detector test {MODEL} -ext_output -dont_show -out results.json"
    for _ in range(2):  # It may replace its own results.
        result = darknet(line, Path("fire_train.txt").read_bytes())
        assert result.code == 0
    assert "+ netkiln run fire.cfg IMAGE... --weights fire_best.weights --labels fire.names --score 0.25" in result.err
    assert re.match(r"Enter Image Path: obj/a_1\.png: Predicted in \d+\.\d{6} milli-seconds\.\n", result.out)
    assert result.out.splitlines()[1:3] == [
        "smoke: 64%\t(left_x:    4   top_y:   40   width:   24   height:   16)",
        "fire: 78%\t(left_x:   36   top_y:    8   width:   24   height:   16)",
    ]
    place = {"center_x": 0.75, "center_y": 0.75, "width": 0.375, "height": 0.25}
    found = {"class_id": 0, "name": "fire", "relative_coordinates": place, "confidence": pytest.approx(RED_SCORE, 1e-4)}
    text = Path("results.json").read_text()
    assert json.loads(text)[1] == {"frame_id": 2, "filename": "obj/b_2.png", "objects": [found]}
    assert '{"center_x":0.750000, "center_y":0.750000, ' in text
    assert cv2.imread("predictions.jpg").shape == (64, 64, 3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_list_from_windows_with_a_missing_image(darknet, encoding):
    result = darknet(
        f"detector test {MODEL} -out r.json", "obj\\a_1.png \r\n\r\ngone.png\r\nobj/b_2.png".encode(encoding)
    )
    assert result.code == 2
    assert "error: gone.png does not exist" in result.err
    assert [frame["frame_id"] for frame in json.loads(Path("r.json").read_text())] == [1, 3]


def test_the_picture_shows_the_latest_answer_with_an_empty_cache(darknet, tmp_path, monkeypatch):
    pictures = []
    for image in ("a_1", "b_2"):
        assert darknet(f"detector test {MODEL} obj/{image}.png").code == 0
        pictures.append(Path("predictions.jpg").read_bytes())
    monkeypatch.setenv("NETKILN_CACHE", str(tmp_path / "empty"))
    assert darknet(f"detector test {MODEL} obj/a_1.png").code == 0
    assert Path("predictions.jpg").read_bytes() == pictures[0] != pictures[1]


def test_the_same_results_are_written_again_with_an_empty_cache(darknet, tmp_path, monkeypatch):
    for cache in ("first", "second"):
        monkeypatch.setenv("NETKILN_CACHE", str(tmp_path / cache))
        assert darknet(f"detector calc_anchors {MODEL.split()[0]} -num_of_clusters 1 -width 64 -height 64").code == 0
    Path("anchors.txt").write_text("mine")
    assert darknet(f"detector calc_anchors {MODEL.split()[0]} -num_of_clusters 1 -width 64 -height 64").code == 2
    assert Path("anchors.txt").read_text() == "mine"


def test_files_that_netkiln_did_not_write_stay(darknet):
    for name in ("results.json", "predictions.jpg"):
        save(Path(name), "mine")
    assert "results.json exists" in darknet(f"detector test {MODEL} obj/b_2.png -out results.json").err
    labels = Path("obj/b_2.txt").read_text()
    assert darknet(f"detector test {MODEL} obj/b_2.png -save_labels").code == 2
    assert [Path(name).read_text() for name in ("results.json", "predictions.jpg", "obj/b_2.txt")] == ["mine"] * 2 + [
        labels
    ]
    assert darknet(f"detector test {MODEL} obj/b_2.png -save_labels --force").code == 0
    assert Path("obj/b_2.txt").read_text() == "0 0.7500 0.7500 0.3750 0.2500\n"


def test_the_short_form_with_a_threshold(darknet):
    result = darknet("-i 0 detect fire.cfg fire_best.weights obj/a_1.png -thresh 0.7")
    assert result.out.splitlines()[1:] == ["fire: 78%"]


def test_flags_go_anywhere_and_those_of_other_verbs_are_passed_over(darknet):
    result = darknet(f"-nogpu detector -dont_show -thresh 0.7 -map test {MODEL} obj/a_1.png -points 11")
    assert result.out.splitlines()[1:] == ["fire: 78%"]
    assert "-map is passed over" in result.err and "-points 11 is passed over" in result.err
    assert "needs a verb" in darknet("detector -dont_show -thresh").err


def ask_for_graphs():
    save(Path("fire.cfg"), Path("fire.cfg").read_text().replace("[net]", "[net]\nuse_cuda_graph=1"))


def test_without_a_gpu_it_says_so(darknet, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    ask_for_graphs()
    result = darknet(f"-i 1 detector test {MODEL} obj/b_2.png")
    assert result.out.splitlines()[1:] == ["fire: 78%"] and "--engine" not in result.err
    for words in ("this runs on the CPU: ", "-i 1 is passed over", "use_cuda_graph=1 in fire.cfg is passed over"):
        assert words in result.err


@pytest.mark.parametrize(
    ("flags", "graphs", "used"),
    [("", False, (0, 0)), ("-i 1", True, (1, 2)), ("-gpus 2,3", True, (2, 2)), ("-nogpu", True, None)],
)
def test_a_gpu_is_used_and_replays_if_the_cfg_asks(darknet, stand_in_gpus, flags, graphs, used):
    if graphs:
        ask_for_graphs()
    result = darknet(f"detector test {MODEL} {flags}", b"obj/b_2.png\n" * 4)
    assert result.out.count("fire: 78%") == 4 and ("--engine cuda" in result.err) == bool(used)
    busy = [(gpu.index, sum(graph.replays for graph in gpu.graphs)) for gpu in stand_in_gpus if gpu.downloaded]
    assert busy == ([used] if used else [])


def test_partial_keeps_the_first_layers(darknet):
    small_detector(Path(), classes=3)
    values = np.random.default_rng(0).uniform(0.1, 1, 248 + 1216 + 3552 + 7040 + 528 + 12192 + 400).astype("<f4")
    save(Path("small.weights"), struct.pack("<3iQ", 0, 2, 0, 640) + values.tobytes())
    # Two convolutions, each with four numbers of batch norm for each filter.
    wanted = struct.pack("<3iQ", 0, 2, 5, 0) + values[: 8 * (4 + 27) + 16 * (4 + 72)].tobytes()
    for classes in (3, 1):
        small_detector(Path(), classes=classes)
        assert darknet(f"partial small.cfg small.weights {classes}.conv.2 2").code == 0
        assert Path(f"{classes}.conv.2").read_bytes() == wanted
    assert "only its first 4 layers fit" in darknet("partial small.cfg small.weights out 5").err
    assert "holds only the first 2 layers" in darknet("partial small.cfg 3.conv.2 out 3").err
    assert darknet("partial small.cfg small.weights small.weights 2").code == 2
    assert Path("small.weights").stat().st_size == 20 + values.nbytes and not Path("out").exists()


def write_video():
    writer = cv2.VideoWriter("test.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 10, (64, 64))
    for _ in range(3):
        writer.write(picture(red=(0, 0))[..., ::-1].copy())
    writer.release()


def test_demo_writes_json_and_a_video_without_boxes_on_a_gpu(darknet, stand_in_gpus):
    write_video()
    ask_for_graphs()
    line = f"detector demo {MODEL} test.mp4 -thresh 0.1 -json_file_output seen.json -out_filename out.mp4"
    for flag, is_drawn in (("", True), ("-dontdraw_bbox", False)):
        result = darknet(f"{line} {flag}")
        assert result.code == 0 and ("fire: " in result.out) == is_drawn and stand_in_gpus[-1].graphs
        frames = json.loads(Path("seen.json").read_text())
        assert [(frame.pop("frame_id"), *frame) for frame in frames] == [(n, "objects") for n in (1, 2, 3)]
        assert frames[2]["objects"][0]["relative_coordinates"]["center_x"] == 0.25
        # The video has no green but in what is drawn.
        assert (cv2.VideoCapture("out.mp4").read()[1][..., 1].max() > 100) == is_drawn
    save(Path("seen.json"), "mine")
    assert darknet(line).code == 2 and Path("seen.json").read_text() == "mine"


def stop_at_second_frame(monkeypatch):
    """As a service manager or `timeout` does."""
    frames = iter(range(100))
    monkeypatch.setattr(demo, "print_boxes", lambda *_, **__: next(frames) and signal.raise_signal(signal.SIGTERM))


def test_a_demo_of_a_video_that_is_cut_short_does_not_look_whole(darknet, stand_in_gpus, monkeypatch):
    write_video()
    line = f"detector demo {MODEL} test.mp4 -json_file_output seen.json"
    assert darknet(line).code == 0
    stop_at_second_frame(monkeypatch)
    assert darknet(line).code == 130
    assert [len(json.loads(Path(name).read_text())) for name in ("seen.json", "seen.unfinished.json")] == [3, 2]


def test_a_camera_that_refuses_leaves_no_json_and_one_that_is_stopped_leaves_all(darknet, stand_in_gpus, monkeypatch):
    stop_at_second_frame(monkeypatch)
    with camera("http", [mjpeg(endless(picture(red=(0, 0))))], "Basic") as server:
        line = f"detector demo {MODEL} -json_file_output seen.json -out_filename seen.mp4"
        assert darknet(f"{line} http://{server.place}").code == 2 and not Path("seen.json").exists()
        assert darknet(f"{line} {server.url}").code == 0
    first, last = (frame["frame_id"] for frame in json.loads(Path("seen.json").read_text()))
    assert cv2.VideoCapture("seen.mp4").get(cv2.CAP_PROP_FRAME_COUNT) == last - first + 1


@pytest.mark.slow
def test_demo(darknet):
    write_video()
    save(Path("coco.data"), "classes= 2\nnames = data/absent.names\n")
    Path("yolov4.cfg").write_bytes(Path("fire.cfg").read_bytes())
    Path("yolov4.weights").write_bytes(Path("fire_best.weights").read_bytes())
    result = darknet("detector demo coco.data yolov4.cfg yolov4.weights test.mp4 -benchmark")
    assert (result.code, len(re.findall(r"^FPS:[\d.]+ \t AVG_FPS:[\d.]+$", result.out, re.MULTILINE))) == (0, 3)
    assert "+ netkiln run yolov4.cfg test.mp4 --weights yolov4.weights" in result.err
    result = darknet(f"detector demo {MODEL} test.mp4 -thresh 0.1 -out_filename out.avi")
    assert result.out.count("Objects:\n\nfire: ") == 3
    assert cv2.VideoCapture("out.mp4").get(cv2.CAP_PROP_FRAME_COUNT) == 3
    assert "-http_post_host cannot be honoured" in darknet(f"detector demo {MODEL} test.mp4 -http_post_host a").err


@pytest.mark.slow
def test_demo_serves_a_network_camera_on_both_ports(darknet):
    video, boxes, seen = free_port(), free_port(), {}

    def frames():
        """The camera's own thread watches, so that no frame comes before its viewers."""
        seen["json"] = viewer(boxes, "/")
        pictures = viewer(video, "/")
        yield picture(red=(0, 0))
        seen["picture"] = next(split_jpegs(pictures.read1))
        yield from endless(picture(red=(0, 0)))

    with camera("http", [mjpeg(frames())], "Digest") as server:
        line = f"{server.url} -mjpeg_port {video} -json_port {boxes} -time_limit_sec 2 -json_file_output all.json"
        result = darknet(f"detector demo {MODEL} {line}")
    assert result.code == 0
    assert f"http://{server.place}" in result.err and "s3cr" not in result.out + result.err
    first = json.load(seen["json"])[0]
    assert first == json.loads(Path("all.json").read_text())[0]
    assert [found["name"] for found in first["objects"]] == ["fire"]
    assert cv2.imdecode(np.frombuffer(seen["picture"], np.uint8), cv2.IMREAD_COLOR).shape == (64, 64, 3)


@pytest.mark.parametrize(
    ("flags", "fire_ap", "counts"),
    [
        ("", 2 / 3, "TP = 3, FP = 0, FN = 1, average IoU = 88.89 %"),
        ("-points 11 -thresh 0.7", 7 / 11, "TP = 2, FP = 0, FN = 2"),
        ("-iou_thresh 0.75", 1 / 3, "TP = 2, FP = 1, FN = 2"),
    ],
)
def test_map(darknet, flags, fire_ap, counts):
    result = darknet(f"detector map {MODEL} {flags}")
    assert f"class_id = 0, name = fire, ap = {fire_ap:.2%}" in result.out
    assert counts in result.out
    assert f") = {(fire_ap + 1) / 2:f}, or " in result.out


@pytest.mark.slow
def test_train_takes_the_flags_of_the_score(darknet):
    # An epoch is one iteration, and the weights stay as they are.
    save(
        Path("fire.cfg"),
        Path("fire.cfg").read_text().replace("[net]", "[net]\nbatch=2\nmax_batches=5\nlearning_rate=0"),
    )
    result = darknet(f"detector -map -dont_show train {MODEL} -mAP_epochs 2 -iou_thresh 0.75 -points 11 -letter_box")
    scored = re.findall(
        r"^ (\d+): .*\n(?:Saving.*\n)* mean average precision \(mAP@0.75\) = ([\d.]+)", result.out, re.M
    )
    # One fire of three is found, which reaches 4 of the 11 recalls.
    assert scored == [(step, f"{(4 / 11 + 1) / 2:f}") for step in "245"]
    assert "letter_box=1" in Path("runs/fire-1/best.cfg").read_text()
    save(Path("fire.cfg"), Path("fire.cfg").read_text().replace("max_batches=5", "max_batches=6"))
    result = darknet("detector train fire.data fire.cfg backup/fire_last.weights -map")
    assert result.out.count("avg loss") == 1 and f"(mAP@0.50) = {(2 / 3 + 1) / 2:f}" in result.out


@pytest.mark.parametrize("verb", ["map", "recall"])
def test_a_score_leaves_out_a_broken_image_only_if_asked(darknet, verb):
    save(Path("obj/b_2.png"), b"broken")
    refused = darknet(f"detector {verb} {MODEL}")
    assert refused.code == 2 and "b_2.png" in refused.err and "mAP" not in refused.out
    assert darknet(f"detector {verb} {MODEL} --skip-bad").code == 0
    for photo in Path("obj").glob("*.png"):
        photo.write_bytes(b"broken")
    assert "no image can be scored" in darknet(f"detector {verb} {MODEL} --skip-bad").err


def test_recall_and_anchors(darknet):
    assert darknet(f"detector recall {MODEL}").out.endswith(
        "    1     3     4\tRPs/Img: 1.50\tIOU: 66.67%\tRecall:75.00%\n"
    )
    result = darknet("detector calc_anchors fire.data -num_of_clusters 3 -width 320 -height 160")
    assert result.out.endswith("anchors =  32, 16,  80, 40, 120, 40\n")
    assert Path("anchors.txt").read_text() == " 32, 16,  80, 40, 120, 40"


def test_valid_writes_voc_and_coco_results(darknet):
    assert darknet(f"detector valid {MODEL}").code == 0
    name, _, *edges = Path("results/comp4_det_test_smoke.txt").read_text().split()
    assert (name, list(map(float, edges))) == ("a_1", [5, 41, 29, 57])
    save(Path("fire.data"), Path("fire.data").read_text() + "eval=coco\n")
    darknet(f"detector valid {MODEL}")
    last = json.loads(Path("results/coco_results.json").read_text())[-1]
    assert last == {"image_id": 2, "category_id": 1, "bbox": [36, 40, 24, 16], "score": pytest.approx(RED_SCORE, 1e-4)}


@pytest.mark.slow
def test_classifier(darknet):
    words = "[net] width=8 height=8 channels=3 [avgpool] [connected] output=2 activation=linear [softmax]"
    save(Path("c.cfg"), words.replace(" ", "\n"))
    write_weights("c.weights", [0, 0], [[2, 0, 0], [0, 0, 2]])
    for name, color in (("1_fire", (255, 0, 0)), ("2_smoke", (0, 0, 255)), ("3_smoke", (255, 0, 0))):
        save(Path(f"c/{name}.png"), plain(color))
    save(Path("c.list"), "\n".join(map(str, sorted(Path("c").iterdir()))))
    save(Path("c.data"), "classes=2\nvalid=c.list\nlabels=fire.names\n")
    result = darknet("classifier predict c.data c.cfg c.weights c/2_smoke.png -t 2")
    assert result.out.splitlines()[1:] == ["smoke: 0.880797", "fire: 0.119203"]
    assert darknet("classifier valid c.data c.cfg c.weights").out == "2: top 1: 0.666667, top 1: 0.666667\n"
    save(Path("c.data"), Path("c.data").read_text() + "top=2\n")
    assert darknet("classifier valid c.data c.cfg c.weights").out == "2: top 1: 0.666667, top 2: 1.000000\n"
    assert darknet("classifier predict c.data c.cfg c.weights c/2_smoke.png").out.endswith("fire: 0.119203\n")
    assert "c.cfg is not a detector" in darknet("detector test c.data c.cfg c.weights c/1_fire.png").err
