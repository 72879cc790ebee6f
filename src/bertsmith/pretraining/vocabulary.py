"""Learning a vocabulary from a corpus, for its own sake or for a new model."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from bertsmith.checkpoint.output import claim_output
from bertsmith.checkpoint.record import VOCABULARY, Record
from bertsmith.data.skipped import note_skipped
from bertsmith.data.sources import Source, open_source
from bertsmith.errors import InputError, check_choice, check_range
from bertsmith.files.cache import cached
from bertsmith.files.paths import hash_values, one_command
from bertsmith.notes import note
from bertsmith.options import VocabOptions
from bertsmith.text.learning import KINDS, MOST_TOKENS, learn_vocabulary
from bertsmith.text.tokenizer import Tokenizer
from bertsmith.text.vocabulary import Vocabulary
from bertsmith.text.vocabulary_files import read_token_lines, write_token_lines, write_vocabulary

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


# From raw text to a vocabulary.
@one_command()
def train_vocab(options: VocabOptions) -> Tokenizer:
    check_choice("--kind", options.kind, KINDS)
    check_range("--min-count", options.min_count, 1, 2**31)
    if options.min_count > 1 and options.kind != "whitespace":
        raise InputError(
            f"--min-count goes with --kind whitespace. To limit --kind {options.kind}, use --vocab-size."
        )
    source = open_source(options.corpus, options.texts, options.reading)
    skipped: Counter[str] = Counter()
    if options.output is None:
        vocabulary = learn_from(source, options.kind, options.vocab_size, options.cased, skipped, options.min_count)
    else:
        with claim_output(options.output) as out:
            if out.previous and out.previous.kind != VOCABULARY:
                raise InputError(
                    f"{out.folder} holds a model, which another vocabulary would ruin. Give -o a new folder."
                )
            vocabulary = learn_from(
                source, options.kind, options.vocab_size, options.cased, skipped, options.min_count
            )
            stored = {"kind": options.kind, "vocab_size": len(vocabulary.lines), "cased": not vocabulary.lowercase}
            with out.saving(Record(VOCABULARY, options=stored, hashes={"data": source.fingerprint})) as folder:
                write_vocabulary(folder, vocabulary)
    note_skipped(skipped)
    return Tokenizer(vocabulary)
