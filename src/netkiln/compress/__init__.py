"""Models at reduced precision: FP16 repair and INT8."""
