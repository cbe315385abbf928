"""How large an input may be, so that a damaged or hostile one is refused before it takes the memory.

docs/reference/limits.md lists these.
"""

from dataclasses import dataclass

from netkiln.errors import ModelError, NetkilnError


class NetworkLimitError(ModelError):
    """A graph passes a limit. The message names the layer, and `formats.read` adds the file."""


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str

    def __str__(self) -> str:
        return f"the limit of {self.most:,} {self.unit}"

    def check(self, amount: int, subject: object, *advice: str, error: type[NetkilnError] = ModelError) -> None:
        if amount > self.most:
            raise error(f"{subject} passes {self}", *advice)


DESCRIPTION_FILE = Limit(8_000_000, "bytes for a network's description, settings or class names")
LABEL_FILE = Limit(4_000_000_000, "bytes for a list or labels")
WEIGHT_FILE = Limit(4_000_000_000, "bytes for weights")

# What an int counts in C.
TENSOR_VALUES = Limit(2**31 - 1, "values in one tensor")
# As float32, what one ONNX file or caffemodel holds.
WEIGHTS = Limit(2**29, "weights in one network")
# A folder's programs keep a batch in static arrays, and linkers give those 2 GiB in all.
BATCH = Limit(2**30, "bytes for the inputs and outputs of a batch")
LAYERS = Limit(50_000, "layers")
CLASSES = Limit(100_000, "classes")

NESTING = Limit(64, "levels of nesting")
# The JSON parser's own.
JSON_NESTING = Limit(200, "levels of nesting")
EXPANDED_CHARACTERS = Limit(8_000_000, "characters from templates or aliases")
TEMPLATE_STEPS = Limit(200_000, "template steps")
INI_ENTRIES = Limit(200_000, "sections and keys")
INI_WORK = Limit(40_000_000, "characters of work on references, variables and arithmetic")

# Pillow's own, which a program can only change for the whole process.
IMAGE_PIXELS = Limit(178_956_970, "pixels in one image")
