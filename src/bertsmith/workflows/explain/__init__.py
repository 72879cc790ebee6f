"""Following one input through a model."""
