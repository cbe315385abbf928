"""Which of a trained detector's classes each class of new data starts from."""

from dataclasses import dataclass
from typing import Self

from netkiln.data.datasets import Classes
from netkiln.tasks.matching import by_name
from netkiln.text import counted, some


@dataclass(frozen=True)
class ClassChange:
    # Of the detector, which may have no labels.
    labels: tuple[str, ...]
    count: int
    names: tuple[str, ...]
    # For each new class, the old one of its name; else, where the count stays, the one in its place.
    sources: list[int | None]

    @classmethod
    def of(cls, labels: tuple[str, ...], count: int, classes: Classes) -> Self:
        names = classes.names if classes.named or len(labels) != len(classes) else labels
        found = range(count) if labels == names else by_name(names, labels if len(labels) == count else ()).tolist()
        sources = [source if source >= 0 else at if len(names) == count else None for at, source in enumerate(found)]
        return cls(labels, count, names, sources)

    @property
    def moves_rows(self) -> bool:
        return self.sources != list(range(self.count))

    def notices(self, *, is_trained: bool, detail: str = "") -> list[str]:
        if len(self.names) == self.count:
            is_renamed = self.labels and self.labels != self.names
            return [f"The classes {some(self.labels)} become {some(self.names)}."] if is_renamed else []
        known = [name for name, source in zip(self.names, self.sources, strict=True) if source is not None]
        kept = f" They keep their trained weights for boxes{f' and for {some(known)}' if known else ''}."
        before = counted(self.count, "class", "classes")
        resized = f"The heads had {before} and are resized to the data's {len(self.names):,}{detail}."
        return [resized + kept * is_trained]
