"""Ranking documents and scoring rankings. It knows vectors and words, and no model."""
