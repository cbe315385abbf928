"""A classifier or segmenter imitates its teacher's probabilities, for the image or for each pixel."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from netkiln.training.labelling.logits import Logits
from netkiln.training.objective import Imitation, Size


class SameProbabilities(Imitation):
    """T^2 KL(teacher || student) at the temperature T. The factor keeps the gradient's size as T changes."""

    takes_any_size = True

    def __init__(self, own: Logits, theirs: Logits, classes: Sequence[int], temperature: float) -> None:
        self.outputs = (theirs.name,)
        self._own, self._theirs, self._classes, self._temperature = own, theirs, list(classes), temperature

    def loss(self, outputs: Sequence[Tensor], taught: Sequence[Tensor], size: Size, *, hard: bool) -> Tensor:
        # With the channels last in memory, a softmax over a few classes is several times slower.
        own, theirs = self._own.read(outputs[0]).contiguous(), self._theirs.read(taught[0])[:, self._classes]
        if own.shape != theirs.shape:
            # The finer of the two maps, as far as the example has pixels.
            sides = [
                min(max(pair), side) for *pair, side in zip(own.shape[2:], theirs.shape[2:], size[::-1], strict=True)
            ]
            own, theirs = (functional.interpolate(logits, sides, mode="bilinear") for logits in (own, theirs))
        if hard:
            return functional.cross_entropy(own, theirs.argmax(1))
        log_p, wanted = (own / self._temperature).log_softmax(1), (theirs.contiguous() / self._temperature).softmax(1)
        return self._temperature**2 * functional.kl_div(log_p, wanted, reduction="sum") / own[:, 0].numel()
