"""Detectors that predict one box from each cell, as YOLOX, PicoDet and YOLOv8 and its successors do."""
