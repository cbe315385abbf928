"""What each of the older tools has for the options that advice names: a flag, or a line of its own files."""

_NCSDK = {"weights": "-w", "inputs": "-in", "outputs": "-on", "size": "-is", "output": "-o", "samples": "--images"}
EQUIVALENTS = {
    "bonnet train": {
        "weights": "-p",
        "out": "-l",
        "optimizer.rate": "lr in train.yaml",
        "batch": "batch_size in train.yaml",
    },
    "caffe": {
        "weights": "-weights",
        "resume": "-snapshot",
        "optimizer.rate": "base_lr in the solver",
        "passes": "iter_size in the solver",
        "steps": "max_iter in the solver",
        "batch": "batch_size in the prototxt",
    },
    "darknet": {
        "score": "-thresh",
        "weights": "WEIGHTS after the cfg",
        "labels": "names= in the .data file",
        "resume": "WEIGHTS from the backup folder",
        "optimizer.rate": "learning_rate= in the cfg",
        "batch": "batch= in the cfg",
        "passes": "subdivisions= in the cfg",
        "steps": "max_batches= in the cfg",
        "size": "width= and height= in the cfg",
    },
    "n2d2": {
        "weights": "-w",
        "seed": "-seed",
        "epochs": "-learn-epoch",
        "optimizer.rate": "LearningRate in the INI file",
        "batch": "BatchSize in the INI file",
    },
    "mvNCCheck": {**_NCSDK, "samples": "-i", "images": "-i"},
    "mvNCProfile": _NCSDK,
    "mvNCCompile": _NCSDK,
}


def equivalents_in(command: str, flags: set[str]) -> dict[str, str]:
    """For a command such as "caffe train", which follows these flags. Those that it shares with netkiln count too."""
    shared = {flag[2:].replace("-", "_"): flag for flag in flags if flag.startswith("--")}
    own = EQUIVALENTS.get(command) or EQUIVALENTS.get(command.split()[0], {})
    return shared | {name: words for name, words in own.items() if words in flags or not words.startswith("-")}
