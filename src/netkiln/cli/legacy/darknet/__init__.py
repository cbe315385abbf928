"""`netkiln darknet ...`: the verbs and flags of Darknet's detector and classifier."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

from netkiln.cli.legacy.flags import FORCE, SKIP_BAD, Flag, choose_verb, natural, one_of, parse, positive

_NO_WINDOW = "netkiln opens no window."
_OTHER_VERB = "Darknet too uses it only in its other verbs."
_TREE = "netkiln takes the deepest class whose path is likelier than 0.5."


def _fraction(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise ValueError("It takes a number from 0 to 1.")
    return float(text)


def _devices(text: str) -> list[int]:
    if not re.fullmatch(r"-1|[0-9]{1,4}(,[0-9]{1,4})*", text):
        raise ValueError("It takes the numbers of GPUs, as in 0 or 0,1.")
    return [int(number) for number in text.split(",")]


_DEVICES = (
    Flag("-i", "The GPU to use, where there is one. Default: 0.", kind=_devices),
    Flag("-gpus", "As -i. Of several, the first is used.", kind=_devices),
    Flag("-nogpu", "Use the CPU.", values=0),
)
_WINDOW = (Flag("-dont_show", "Nothing is shown in any case.", values=0), Flag("-show", values=0, ignored=_NO_WINDOW))
_RUNNING = (
    *_WINDOW,
    Flag("--threads", "netkiln's own: threads to run the network on.", kind=positive),
    *_DEVICES,
)
_LETTER_BOX = Flag("-letter_box", "Fit each image to the input, keeping its shape.", values=0)
_DETECTING = (*_RUNNING, _LETTER_BOX, Flag("-hier", kind=one_of("0.5", ".5"), ignored=_TREE))
_THRESH = Flag("-thresh", "The score that a box must exceed.", kind=_fraction)
_ALL_BOXES = (*_DETECTING, Flag("-thresh", kind=_fraction, ignored="as in Darknet, every box above 0.001 counts."))
_SHOWING = (
    _THRESH,
    Flag("-ext_output", "Print each box's place in pixels.", values=0),
    Flag("-benchmark_layers", "Also time each layer.", values=0),
    FORCE,
)
_TEST = (
    *_DETECTING,
    *_SHOWING,
    Flag("-out", "Write the boxes of all images as JSON.", kind=Path),
    Flag("-save_labels", "Write each image's boxes as its label file.", values=0),
)
_DEMO = (
    *_DETECTING,
    *_SHOWING,
    Flag("-c", "The camera, where no video is given. Default: 0.", kind=natural),
    Flag("-out_filename", "Write the video with its boxes, as .mp4.", kind=Path),
    Flag("-json_file_output", "Write the boxes of all frames as JSON.", kind=Path),
    Flag("-dontdraw_bbox", "Neither draw the boxes nor print them.", values=0),
    Flag("-benchmark", "Print only the frames per second.", values=0),
    Flag("-time_limit_sec", "Stop after this many seconds.", kind=natural),
    Flag("-avgframes", ignored="each frame is answered on its own."),
    Flag("-mjpeg_port", "Serve the video on this PORT, to this machine alone; or on ADDRESS:PORT."),
    Flag("-json_port", "Serve the boxes as JSON, likewise."),
    Flag("-http_post_host", refused="netkiln posts nothing. Read the boxes from -json_port."),
    Flag("-prefix", refused="Frames are not saved one by one. -out_filename writes them as a video."),
)
_MATCHING = (
    Flag("-iou_thresh", "The overlap that makes a hit. Default: 0.5.", kind=_fraction),
    Flag("-points", "The recalls that AP is the mean over: 11 or 101. Default: 0, the whole curve.", kind=natural),
)
_MAP = (*_DETECTING, _THRESH, *_MATCHING, SKIP_BAD)
_VALID = (*_ALL_BOXES, Flag("-out", "The start of the result files' names."), FORCE)
_ANCHORS = (
    *_WINDOW,
    Flag("-num_of_clusters", "How many anchors to find. Default: 5.", kind=positive),
    Flag("-width", "The network's width.", kind=positive, required=True),
    Flag("-height", "The network's height.", kind=positive, required=True),
    FORCE,
)
_TRAIN = (
    *_WINDOW,
    Flag("-map -topk", "Print the score whenever it is measured.", values=0),
    Flag("-clear", "Start at iteration 0, whatever the weights have seen.", values=0),
    *_DEVICES,
    Flag("-mjpeg_port -json_port", ignored="the chart is in chart.png, and more are in the run's report.html."),
    Flag("-chart", ignored="the chart is drawn anew, from the run's log."),
    Flag("-show_imgs", values=0, ignored=_NO_WINDOW),
    SKIP_BAD,
    FORCE,
)
_TRAIN_DETECTOR = (
    *_TRAIN,
    *_MATCHING,
    _LETTER_BOX,
    Flag("-mAP_epochs", "Measure the mAP every so many epochs.", kind=positive),
    Flag("-thresh", kind=_fraction, ignored="the mAP does not depend on it."),
)
_PREDICT = (*_RUNNING, Flag("-t", "How many classes to print. Default: top= of the .data file.", kind=natural))

# For each verb: its positional arguments, its flags, and the function that does it.
_Verb = tuple[str, tuple[Flag, ...], str]
_MODEL = "DATA CFG [WEIGHTS]"
_DETECTOR: dict[str, _Verb] = {
    "test": (f"{_MODEL} [IMAGE]", _TEST, "stills.test"),
    "demo": (f"{_MODEL} [VIDEO]", _DEMO, "demo.demo"),
    "train": (_MODEL, _TRAIN_DETECTOR, "training.train"),
    "map": (_MODEL, _MAP, "scoring.mean_ap"),
    "recall": (_MODEL, (*_ALL_BOXES, SKIP_BAD), "scoring.recall"),
    "valid": (_MODEL, _VALID, "scoring.valid"),
    "calc_anchors": ("DATA", _ANCHORS, "scoring.calc_anchors"),
}
_CLASSIFIER: dict[str, _Verb] = {
    "predict": (f"{_MODEL} [IMAGE]", _PREDICT, "stills.predict"),
    "train": (_MODEL, _TRAIN, "training.train"),
    "valid": (_MODEL, (*_RUNNING, SKIP_BAD), "scoring.accuracy"),
}
_PARTIAL: _Verb = ("CFG WEIGHTS OUTPUT LAYERS", (*_DEVICES, FORCE), "first_layers.partial")


def main(words: list[str]) -> None:
    verbs: dict[str, Callable[[list[str]], None]] = {
        "detector": partial(_choose, "darknet detector", _DETECTOR),
        "detect": partial(_run, "darknet detect", ("CFG WEIGHTS [IMAGE]", _TEST, "stills.detect")),
        "classifier": partial(_choose, "darknet classifier", _CLASSIFIER),
        "partial": partial(_run, "darknet partial", _PARTIAL),
    }
    choose_verb("darknet", _verb_first(words), verbs)


def _choose(tool: str, verbs: dict[str, _Verb], words: list[str]) -> None:
    """Darknet takes the flags of all of a tool's verbs with any of them."""
    shared = {name: flag for _, flags, _ in verbs.values() for flag in flags for name in flag.names.split()}

    def run(name: str, words: list[str]) -> None:
        positional, flags, home = verbs[name]
        own = {spelling for flag in flags for spelling in flag.names.split()}
        others = [
            replace(shared[word], names=word, kind=str, required=False, refused="", ignored=_OTHER_VERB)
            for word in dict.fromkeys(words)
            if word in shared.keys() - own and not word.startswith("--")
        ]
        _run(f"{tool} {name}", (positional, (*flags, *others), home), words)

    choose_verb(tool, _verb_first(words), {name: partial(run, name) for name in verbs})


def _verb_first(words: list[str]) -> list[str]:
    """Darknet takes its flags anywhere, also before a verb."""
    flags = (flag for _, flags, _ in (*_DETECTOR.values(), *_CLASSIFIER.values()) for flag in flags)
    values = {name: flag.values for flag in flags for name in flag.names.split()}
    place = 0
    while place < len(words) and words[place] in values:
        place += 1 + int(values[words[place]])
    return [*words[place : place + 1], *words[:place], *words[place + 1 :]] if place < len(words) else []


def _run(command: str, verb: _Verb, words: list[str]) -> None:
    positional, flags, home = verb
    given = parse(command, positional, flags, words)
    module, _, function = home.partition(".")
    getattr(import_module(f"{__package__}.{module}"), function)(given)
