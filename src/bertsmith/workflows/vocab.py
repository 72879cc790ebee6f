"""From raw text to a vocabulary."""

from collections import Counter

from bertsmith.data.frames import Frame
from bertsmith.data.options import ColumnNames, ReadOptions
from bertsmith.data.skipped import note_skipped
from bertsmith.data.sources import Paths, Texts, open_source
from bertsmith.disk.overlap import one_command
from bertsmith.disk.paths import AnyPath
from bertsmith.errors import InputError, check_choice, check_range
from bertsmith.runs.vocabulary import learn_from
from bertsmith.store.output import claim_output
from bertsmith.store.record import VOCABULARY, Record
from bertsmith.text.learning import KINDS
from bertsmith.text.tokenizer import Tokenizer
from bertsmith.text.vocabulary_files import write_vocabulary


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
