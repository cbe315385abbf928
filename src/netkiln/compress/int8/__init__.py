"""INT8: from a float Model and calibration samples to a QDQ Model."""

from netkiln.compress.int8.max_drop import meet_score
from netkiln.compress.int8.quantizer import Quantizer
from netkiln.compress.int8.summary import Summary, summarise

__all__ = ["Quantizer", "Summary", "meet_score", "summarise"]
