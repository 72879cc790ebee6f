"""Paths, atomic writing, caches, limits, and the files of a model."""
