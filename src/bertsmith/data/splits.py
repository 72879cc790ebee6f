"""Moved."""

from bertsmith.data.files import training_and_validation as training_and_validation
from bertsmith.data.files import without_training_split as without_training_split
