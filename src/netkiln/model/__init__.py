"""The Model and its Card."""

from netkiln.model.card import Card, Decoding, DepthOutput, Head, ImageOutput, Preprocessing
from netkiln.model.model import Model, Source

__all__ = ["Card", "Decoding", "DepthOutput", "Head", "ImageOutput", "Model", "Preprocessing", "Source"]
