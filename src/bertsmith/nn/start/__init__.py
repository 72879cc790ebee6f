"""Weight initialisation for the `fast` recipe: a model starts out knowing what it would be slow to learn.

- `embeddings.py`: which tokens are alike, and how frequent each is.
- `neighbours.py`: where a token's neighbours are.
- `matching.py`: which tokens the two texts of a pair have in common.

Each writes its own part of the hidden vector, as `dimensions.py` lays out. Only the initial values differ, so the
result is still an ordinary BERT.

When training ends, `further_positions.py` readies the positions that it never reached.
"""
