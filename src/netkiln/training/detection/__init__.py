"""Training detectors, with anchors and without."""
