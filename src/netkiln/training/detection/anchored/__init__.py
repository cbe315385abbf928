"""Detectors whose heads have anchors, trained by Darknet's losses."""
