"""Embeddings, in the forms that search clients expect."""

import numpy as np

from bertsmith.tasks.pretrained.embed import Vector


def shaped(vector: Vector, dimensions: int | None, normalize: bool) -> Vector:
    cut = vector[:dimensions]
    return cut / np.linalg.norm(cut).clip(min=1e-12) if normalize else cut
