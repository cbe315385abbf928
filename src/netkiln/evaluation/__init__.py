"""Scores a model on labelled data."""
