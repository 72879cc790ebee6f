"""Paths, atomic writes, the cache and the Hugging Face hub."""
