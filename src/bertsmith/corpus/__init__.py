"""Tokens to pre-training examples: the token cache, pair sampling and masking."""
