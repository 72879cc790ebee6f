"""Learning a vocabulary from a corpus, for its own sake or for a new model."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from bertsmith.data.sources import Source
from bertsmith.disk.cache import cached
from bertsmith.disk.paths import hash_values
from bertsmith.errors import check_range
from bertsmith.notes import note
from bertsmith.text.learning import MOST_TOKENS, learn_vocabulary
from bertsmith.text.vocabulary import Vocabulary
from bertsmith.text.vocabulary_files import read_token_lines, write_token_lines

# Raise it when the same text would give another vocabulary.
_VERSION = 3
_SMALLEST = 8


def cached_vocabulary(source: Source, size: int | None, cased: bool) -> Vocabulary:
    """The corpus's WordPiece vocabulary, learned only the first time."""

    def build(folder: Path) -> None:
        # What is skipped is said once, when the corpus is tokenized.
        write_token_lines(folder / "vocab.txt", learn_from(source, "wordpiece", size, cased, Counter()))

    key = hash_values(_VERSION, source.fingerprint, size, cased)
    folder = cached("vocabulary", key, build, [stamp.path for stamp in source.stamps])
    return Vocabulary(read_token_lines(folder / "vocab.txt"), lowercase=not cased)


def learn_from(
    source: Source, kind: str, size: int | None, cased: bool, skipped: Counter[str], min_count: int = 1
) -> Vocabulary:
    if size is not None:
        check_range("--vocab-size", size, _SMALLEST, MOST_TOKENS)
    note(f"Learning a vocabulary from {source.name}.")
    return learn_vocabulary(texts_of(source, skipped), source.name, kind, size, cased, min_count)


def texts_of(source: Source, skipped: Counter[str]) -> Iterator[str]:
    for passage in source.passages(skipped):
        if passage.text:
            yield passage.text
        if passage.pair:
            yield passage.pair
