"""Learning a vocabulary from a corpus, for its own sake or for a new model."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from bertsmith.checkpoint.output import claim_output
from bertsmith.checkpoint.record import VOCABULARY, Record
from bertsmith.data.frames import Frame
from bertsmith.data.options import ColumnNames, ReadOptions
from bertsmith.data.skipped import note_skipped
from bertsmith.data.sources import Paths, Source, Texts, open_source
from bertsmith.errors import InputError, check_choice, check_range
from bertsmith.files.cache import cached
from bertsmith.files.paths import AnyPath, hash_values, one_command
from bertsmith.notes import note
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
def train_vocab(
    corpus: Paths | Frame | None = None,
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
    encoding_errors: str = "strict",
) -> Tokenizer:
    """Learns a vocabulary from raw text.

    Args:
        corpus: A file, a folder, a list of them, or a data frame.
        output: A folder to save the vocabulary in.
        texts: Documents or pairs in memory, in place of `corpus`.
        kind: "wordpiece", "word", "char", or "whitespace" for text that is already split.
        vocab_size: The most tokens to keep. By default, a size that fits the corpus.
        min_count: With "whitespace", how often a word must occur to be kept.
        cased: Keep capitals and accents.
        text_column: A table's column of texts, by header or by number from 1, or a list of two for pairs.
        header: Whether a table's first row names its columns.
        format: The files' format, such as "text", "csv" or "jsonl". It is inferred by default, as are the columns.
        sheet: The sheet of a workbook that has several, by name or by number from 1.
        encoding: The files' encoding, UTF-8 by default.
        encoding_errors: "strict" refuses a byte that the encoding cannot read, and "replace" gives U+FFFD.

    Returns:
        The tokenizer of the new vocabulary.

    Raises:
        InputError: For a mistake in a file, an argument or a model folder.
    """
    check_choice("--kind", kind, KINDS)
    check_range("--min-count", min_count, 1, 2**31)
    if min_count > 1 and kind != "whitespace":
        raise InputError(f"--min-count goes with --kind whitespace. To limit --kind {kind}, use --vocab-size.")
    source = open_source(corpus, texts, ReadOptions.from_arguments(locals()))
    skipped: Counter[str] = Counter()
    if output is None:
        vocabulary = learn_from(source, kind, vocab_size, cased, skipped, min_count)
    else:
        with claim_output(output) as out:
            if out.previous and out.previous.kind != VOCABULARY:
                raise InputError(
                    f"{out.folder} holds a model, which another vocabulary would ruin. Give -o a new folder."
                )
            vocabulary = learn_from(source, kind, vocab_size, cased, skipped, min_count)
            options = {"kind": kind, "vocab_size": len(vocabulary.lines), "cased": not vocabulary.lowercase}
            with out.saving(Record(VOCABULARY, options=options, hashes={"data": source.fingerprint})) as folder:
                write_vocabulary(folder, vocabulary)
    note_skipped(skipped)
    return Tokenizer(vocabulary)
