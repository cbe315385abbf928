"""Which of a trained detector's classes each class of new data starts from."""

from collections.abc import Sequence


def class_sources(labels: Sequence[str], names: Sequence[str], count: int) -> list[int | None]:
    """For each new class, the old one of its name; else, where the count stays, the one in its place."""
    if tuple(labels) == tuple(names):
        return list(range(count))
    # Names that differ only in case, such as the letters A and a, are different classes.
    exact = {label: place for place, label in enumerate(labels)}
    folded = {label.casefold(): place for label, place in exact.items()}
    return [
        exact.get(name, folded.get(name.casefold(), place if len(names) == count else None))
        for place, name in enumerate(names)
    ]
