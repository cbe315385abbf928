"""Which split of a data set the name of a file or folder speaks of."""

import re

_WORD = re.compile(
    r"(?<![a-z])(trainval|train_extra|train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?|t10k)"
    r"(?:annot|set|images|masks|labels)?(?![a-z])"
)
_USUAL = {"training": "train", "valid": "val", "validation": "val", "testing": "test", "t10k": "test"}


def split_in(name: str) -> str | None:
    """The split that a name speaks of, spelled the usual way: valid, val2017 and valannot all give "val"."""
    match = _WORD.search(name.lower())
    return _USUAL.get(match[1], match[1]) if match else None


def is_split(name: str) -> bool:
    """Whether a name says nothing but a split."""
    return _WORD.fullmatch(re.sub(r"[_ -]?(set|data|20\d\d)$", "", name.lower())) is not None
