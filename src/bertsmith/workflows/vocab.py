"""Learning a vocabulary, for its own sake or for a new model."""

from collections import Counter
from pathlib import Path

from bertsmith.errors import InputError, check_choice, check_range
from bertsmith.files.cache import cached
from bertsmith.files.options import AnyPath, ColumnNames, ReadOptions
from bertsmith.files.paths import hash_values
from bertsmith.files.sources import Paths, Source, Texts, note_skipped, open_source
from bertsmith.notes import status
from bertsmith.store.output import claim_output
from bertsmith.store.record import VOCABULARY, Record
from bertsmith.text.learning import KINDS, MOST_TOKENS, learn_vocabulary
from bertsmith.text.tokenizer import Tokenizer
from bertsmith.text.vocabulary import Vocabulary
from bertsmith.text.vocabulary_files import read_token_lines, write_token_lines, write_vocabulary

# Raise it when the same text would give another vocabulary.
_VERSION = 2
_SMALLEST = 8


def train_vocab(
    corpus: Paths | None = None,
    output: AnyPath | None = None,
    *,
    texts: Texts | None = None,
    kind: str = "wordpiece",
    vocab_size: int | None = None,
    min_count: int = 1,
    cased: bool = False,
    text_column: ColumnNames | None = None,
    header: bool | None = None,
    format: str | None = None,
    sheet: str | int | None = None,
    encoding: str | None = None,
) -> Tokenizer:
    """Learns a vocabulary of word pieces, whole words or characters, and saves it in `output` if given."""
    check_choice("--kind", kind, KINDS)
    check_range("--min-count", min_count, 1, 2**31)
    if min_count > 1 and kind != "whitespace":
        raise InputError(f"--min-count goes with --kind whitespace. To limit --kind {kind}, use --vocab-size.")
    source = open_source(corpus, texts, ReadOptions.given(text_column, header, format, encoding, sheet))
    skipped: Counter[str] = Counter()
    if output is None:
        vocabulary = _learn(source, kind, vocab_size, cased, skipped, min_count)
    else:
        with claim_output(output) as out:
            if out.previous and out.previous.kind != VOCABULARY:
                raise InputError(
                    f"{out.folder} holds a model, which another vocabulary would ruin. Give -o a new folder."
                )
            vocabulary = _learn(source, kind, vocab_size, cased, skipped, min_count)
            options = {"kind": kind, "vocab_size": len(vocabulary.lines), "cased": not vocabulary.lowercase}
            with out.saving(Record(VOCABULARY, options=options, hashes={"data": source.fingerprint})) as folder:
                write_vocabulary(folder, vocabulary)
    note_skipped(skipped)
    return Tokenizer(vocabulary)


def vocabulary_for(source: Source, size: int | None, cased: bool) -> Vocabulary:
    """The corpus's WordPiece vocabulary, learned only the first time."""

    def build(folder: Path) -> None:
        # What is skipped is said once, when the corpus is tokenized.
        write_token_lines(folder / "vocab.txt", _learn(source, "wordpiece", size, cased, Counter()))

    folder = cached("vocabulary", hash_values(_VERSION, source.fingerprint, size, cased), build)
    return Vocabulary(read_token_lines(folder / "vocab.txt"), lowercase=not cased)


def _learn(
    source: Source, kind: str, size: int | None, cased: bool, skipped: Counter[str], min_count: int = 1
) -> Vocabulary:
    if size is not None:
        check_range("--vocab-size", size, _SMALLEST, MOST_TOKENS)
    status(f"Learning a vocabulary from {source.name}.")
    texts = (text for passage in source.passages(skipped) for text in (passage.text, passage.pair) if text)
    return learn_vocabulary(texts, source.name, kind, size, cased, min_count)
