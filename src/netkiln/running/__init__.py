"""Answers for photos, video and cameras."""
