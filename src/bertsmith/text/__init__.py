"""Tokenizers: reading, learning and saving vocabularies, and turning text into token ids."""
