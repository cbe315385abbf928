"""Models at reduced precision: FP16 repair, BF16 and INT8."""
