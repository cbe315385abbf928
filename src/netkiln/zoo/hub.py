"""Files from the Hugging Face hub. A cached file is used without asking the network."""

import json
from pathlib import Path

from netkiln.errors import NetkilnError, warn
from netkiln.keywords import Keyword

_PROBE_SECONDS = 5
# timm's repositories have no class names; this one lists the same 1,000 classes in the same order.
_LABELS_REPOSITORY = "microsoft/resnet-50"


class OfflineError(NetkilnError):
    """A file is not in the local cache, and the hub cannot give it."""


def fetch(repository: str, filename: str) -> Path:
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
