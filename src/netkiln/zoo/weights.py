"""Weights for zoo networks: safetensors files, the user's or the Hugging Face hub's."""

import json
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import load_file

from netkiln.errors import ModelError, NetkilnError, warn
from netkiln.files import read_bytes
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import MISSING, Array, name_of, set_constant, shape_of
from netkiln.text import counted

_PROBE_SECONDS = 5
# timm's repositories have no class names; this one lists the same 1,000 classes in the same order.
_LABELS_REPOSITORY = "microsoft/resnet-50"
# What PyTorch's data-parallel and compiled wrappers, and training frameworks, put before every name.
_WRAPPERS = ("module.", "_orig_mod.", "model.")
_EXPORT = "From PyTorch, write one with safetensors.torch.save_file(model.state_dict(), 'model.safetensors')."


class OfflineError(NetkilnError):
    """A file is not in the local cache, and the hub cannot give it."""


def fetch(repository: str, filename: str) -> Path:
    """A cached file is used without asking the network."""
    import huggingface_hub  # Slow to import, and most models never need it.

    cached = huggingface_hub.try_to_load_from_cache(repository, filename)
    if isinstance(cached, str):
        return Path(cached)
    try:
        # A download retries for a long time when there is no network; this one request fails at once.
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repository, filename), timeout=_PROBE_SECONDS)
        return Path(huggingface_hub.hf_hub_download(repository, filename))
    except Exception as cause:  # The hub's errors and its HTTP client's share no other base class.
        raise OfflineError(
            f"{filename} of {repository} cannot be downloaded from the Hugging Face hub",
            str(cause).strip().partition("\n")[0] or type(cause).__name__,
            f"Connect to the network, or download the file elsewhere and give it with {Keyword('weights')}.",
            f"To measure only its speed, add {Keyword('random_weights', True)}.",
        ) from cause


def imagenet_labels() -> tuple[str, ...]:
    """The first name of each ImageNet class; none, with a warning, if they cannot be had."""
    try:
        names = json.loads(fetch(_LABELS_REPOSITORY, "config.json").read_bytes())["id2label"]
        return tuple(names[str(index)].partition(",")[0] for index in range(1000))
    except (OfflineError, OSError, ValueError, KeyError):
        warn(
            f"the class names cannot be fetched from {_LABELS_REPOSITORY}, so classes are numbered; "
            f"see {Keyword('labels')}"
        )
        return ()


def read_tensors(path: Path) -> dict[str, Array]:
    start = read_bytes(path, ModelError, limit=64)
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the weights", "Fetch them with `git lfs pull`.")
    # The format opens with eight bytes of length, then a JSON object.
    if start[8:9] != b"{":
        raise ModelError(f"{path} is not a safetensors file, which zoo networks take their weights from", _EXPORT)
    try:
        tensors = load_file(path)
    except (SafetensorError, OSError, TypeError) as cause:
        raise ModelError(f"{path} is damaged or cut short: {cause}", "Download or save it again.") from cause
    while tensors and any(all(name.startswith(prefix) for name in tensors) for prefix in _WRAPPERS):
        tensors = {name.partition(".")[2]: array for name, array in tensors.items()}
    return {name: array for name, array in tensors.items() if not name.endswith("num_batches_tracked")}


def fill_weights(model: Model, tensors: dict[str, Array], path: Path) -> Model:
    """A copy with the tensors in place of its placeholders. Layers that the file lacks stay marked as missing."""
    model = model.copy()
    constants = model.graph.initializers
    advice = "Name the architecture that these weights were trained with."
    # A deeper network of the same family holds every tensor of a shallower one, so extra ones cannot be passed over.
    if extra := sorted(tensors.keys() - constants.keys()):
        surplus = counted(len(extra), "tensor")
        raise ModelError(f"{path} has {surplus} that {model.name} lacks, such as {extra[0]}", advice)
    for name, array in tensors.items():
        if array.shape != shape_of(constants[name]):
            needed = shape_of(constants[name])
            raise ModelError(f"{path}: {name} has shape {array.shape}, and {model.name} needs {needed}", advice)
        set_constant(constants[name], array)
    for node in model.graph:
        if all(name_of(value) in tensors for value in node.inputs[1:] if value is not None):
            node.metadata_props.pop(MISSING, None)
    return model
