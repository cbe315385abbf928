"""The Model and its Card."""

from netkiln.model.card import Card, Decoding, Head, Preprocessing
from netkiln.model.model import Model, Source

__all__ = ["Card", "Decoding", "Head", "Model", "Preprocessing", "Source"]
