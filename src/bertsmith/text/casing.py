"""Lower-casing for a vocabulary that claims to be cased and has no capitals, as `bert-base-chinese` does."""

import unicodedata
from dataclasses import replace
from string import ascii_lowercase, ascii_uppercase

from bertsmith.notes import note
from bertsmith.text.tokenizer import Tokenizer
from bertsmith.text.vocabulary import CONTINUATION


def lowercased_if_needed(tokenizer: Tokenizer) -> Tokenizer:
    """Without it, every word with a capital would be unknown. Any other tokenizer is returned as it is."""
    vocabulary = tokenizer.vocabulary
    if vocabulary.lowercase or vocabulary.whitespace or vocabulary.pipeline:
        return tokenizer
    if 2 * len(vocabulary.ids.keys() & ascii_uppercase) > len(vocabulary.ids.keys() & ascii_lowercase) > 0:
        return tokenizer
    words = [word for line in vocabulary.lines if (word := line.removeprefix(CONTINUATION)).isalnum()]
    lettered = [word for word in words if word.lower() != word.upper()]
    if not lettered or sum(word != word.lower() for word in lettered) > len(lettered) / 100:
        return tokenizer
    strip_accents = vocabulary.strip_accents
    # Lower-casing strips accents by default, which would put the tokens that have one out of reach.
    if strip_accents is None and not all(unicodedata.is_normalized("NFD", word) for word in words):
        strip_accents = False
    note("Lower-casing the text, as the model's vocabulary has next to no capitals.")
    return Tokenizer(replace(vocabulary, lowercase=True, strip_accents=strip_accents))
