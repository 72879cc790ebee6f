"""Learning a vocabulary from a corpus. It needs no torch, whose import would take longer than a small corpus."""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from bertsmith.checkpoint.output import claim_output
from bertsmith.checkpoint.record import VOCABULARY, Record
from bertsmith.data.texts import Source, open_source
from bertsmith.errors import InputError, check_choice, check_range
from bertsmith.files.cache import cached
from bertsmith.files.paths import hash_values, protecting_inputs
from bertsmith.notes import Counts, note, option, warn_counts
from bertsmith.options import VocabOptions
from bertsmith.text.learning import KINDS, MOST_TOKENS, learn_vocabulary
from bertsmith.text.tokenizer import Tokenizer
from bertsmith.text.vocabulary import Vocabulary
from bertsmith.text.vocabulary_files import read_token_lines, write_token_lines, write_vocabulary

# Raise it when the same text would give another vocabulary.
_CACHE_VERSION = 4
_MIN_VOCAB_SIZE = 8


@protecting_inputs()
def train_vocab(options: VocabOptions) -> Tokenizer:
    check_choice(option("kind"), options.kind, KINDS)
    check_range(option("min_count"), options.min_count, 1, 2**31)
    if options.min_count > 1 and options.kind != "whitespace":
        raise InputError(
            f"{option('min_count')} goes with {option('kind', 'whitespace')}. "
            f"To limit {option('kind', options.kind)}, use {option('vocab_size')}."
        )
    source = open_source(options.corpus, options.texts, options.reading)
    skipped = Counts()
    with nullcontext() if options.output is None else claim_output(options.output) as output:
        if output and output.previous and output.previous.kind != VOCABULARY:
            raise InputError(
                f"{output.folder} holds a model, which another vocabulary would ruin. Use a new folder."
            )
        vocabulary = _learn(source, options.kind, options.vocab_size, options.cased, skipped, options.min_count)
        if output:
            stored = {"kind": options.kind, "vocab_size": len(vocabulary.lines), "cased": not vocabulary.lowercase}
            with output.saving(Record(VOCABULARY, options=stored, hashes={"data": source.fingerprint})) as folder:
                write_vocabulary(folder, vocabulary)
    warn_counts(skipped)
    return Tokenizer(vocabulary)


def cached_vocabulary(source: Source, size: int | None, cased: bool) -> Vocabulary:
    """The corpus's WordPiece vocabulary, learned only the first time."""

    def build(folder: Path) -> None:
        # What is skipped is reported once, when the corpus is tokenized.
        write_token_lines(folder / "vocab.txt", _learn(source, "wordpiece", size, cased, Counts()))

    key = hash_values(_CACHE_VERSION, source.fingerprint, size, cased)
    folder = cached("vocabulary", key, build, [stamp.path for stamp in source.stamps])
    return Vocabulary(read_token_lines(folder / "vocab.txt"), lowercase=not cased)


def _learn(
    source: Source, kind: str, size: int | None, cased: bool, skipped: Counts, min_count: int = 1
) -> Vocabulary:
    if size is not None:
        check_range(option("vocab_size"), size, _MIN_VOCAB_SIZE, MOST_TOKENS)
    note(f"Learning a vocabulary from {source.name}.")
    return learn_vocabulary(texts_of(source, skipped), source.name, kind, size, cased, min_count)


def texts_of(source: Source, skipped: Counts | None = None) -> Iterator[str]:
    """Yields each paragraph, and each text of a pair."""
    for passage in source.passages(Counts() if skipped is None else skipped):
        yield from filter(None, (passage.text, passage.pair))
