"""The token cache: a corpus is tokenized once, into arrays on disk that are then memory-mapped."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bertsmith.data.texts import Source
from bertsmith.errors import InputError
from bertsmith.files.cache import Entry, cached
from bertsmith.files.lines import read_object, write_json
from bertsmith.files.paths import hash_values
from bertsmith.indexing import Ints
from bertsmith.notes import Counts, Event, Heartbeat, note, warn, warn_counts
from bertsmith.text.learning import split_sentences
from bertsmith.text.tokenizer import CountingTokenizer, Tokenizer

# Raise it when the files, or the way that text becomes sentences, change.
_CACHE_VERSION = 3
_BATCH_CHARACTERS = 2**19
_INVISIBLE = Event("invisible_sentence", "Skipped {counted} with only invisible characters.", "sentence")


@dataclass(frozen=True)
class Corpus:
    tokens: NDArray[Any]  # the ids of all the documents, end to end
    sentence_edges: Ints  # sentence s is tokens[edges[s] : edges[s + 1]], and is never empty
    document_edges: Ints  # the same, from documents to sentences
    is_pair: NDArray[np.bool_]  # for each document: it is a ready-made pair of two sentences
    counts: Ints  # of each token id
    entry: Entry | None = None  # marks the cache's files as in use

    @property
    def sentences(self) -> int:
        return len(self.sentence_edges) - 1

    @property
    def documents(self) -> int:
        return len(self.document_edges) - 1

    @property
    def has_pairs(self) -> bool:
        """Whether any sentence has a next one."""
        return self.sentences > self.documents

    def document_of(self, sentences: Any) -> Any:
        """The document of a sentence, or of each in an array."""
        return self.document_edges.searchsorted(sentences, side="right") - 1


def _dtypes(tokenizer: Tokenizer) -> dict[str, str]:
    return {
        "tokens": "<u2" if len(tokenizer) <= 2**16 else "<u4",
        "sentence_edges": "<i8",
        "document_edges": "<i8",
        "is_pair": "?",
        "counts": "<i8",
    }


def prepare(source: Source, tokenizer: Tokenizer) -> Corpus:
    """Returns the tokenized corpus, from the cache if it is there."""
    key = hash_values(_CACHE_VERSION, source.fingerprint, tokenizer.vocabulary.fingerprint)
    files = [stamp.path for stamp in source.stamps]
    entry = cached("tokens", key, lambda folder: _build(folder, source, tokenizer), files)
    report = read_object(entry / "report.json")
    warn_counts(Counts({Event(*fields): count for *fields, count in report["skipped"]}))
    if report["unknowns"]:
        warn(report["unknowns"])
    # Plain arrays over the maps: slicing a `memmap` is several times slower.
    arrays = {name: np.asarray(np.memmap(entry / name, dtype, "r")) for name, dtype in _dtypes(tokenizer).items()}
    return Corpus(**arrays, entry=entry)


@dataclass
class _Batch:
    sentences: list[str] = field(default_factory=list)
    documents: list[int] = field(default_factory=list)  # the number of each sentence's document
    pair_starts: list[int] = field(default_factory=list)
    characters: int = 0


def _move_spaces_forward(sentences: list[str], opens_document: bool, space: str) -> list[str]:
    """Gives the space between two sentences to the second, for a tokenizer whose tokens hold spaces.

    The end of a paragraph counts as a space, as the next is joined to it.
    """
    moved = []
    follows_space = not opens_document
    for sentence in sentences:
        if stripped := sentence.strip():
            moved.append(space + stripped if follows_space or sentence[0].isspace() else stripped)
        if sentence:
            follows_space = sentence[-1].isspace()
    return moved


def _batches(source: Source, tokenizer: Tokenizer, skipped: Counts) -> Iterator[_Batch]:
    only_at_spaces = tokenizer.vocabulary.whitespace
    # SentencePiece puts a space before every text by itself.
    space = "" if tokenizer.spelling.text(tokenizer.spans("a").ids).startswith(" ") else " "
    batch, document = _Batch(), 0
    for text, opens_document, pair in source.passages(skipped):
        document += opens_document
        if pair is None:
            sentences = split_sentences(text, only_at_spaces)
            if tokenizer.spelling.holds_spaces:
                sentences = _move_spaces_forward(sentences, opens_document, space)
        else:
            batch.pair_starts.append(len(batch.sentences))
            sentences = [text.strip(), space + pair.strip()] if tokenizer.spelling.holds_spaces else [text, pair]
        batch.sentences += sentences
        batch.documents += [document] * len(sentences)
        batch.characters += len(text) + len(pair or "")
        if batch.characters >= _BATCH_CHARACTERS:
            yield batch
            batch = _Batch()
    yield batch


def _prefetch(batches: Iterator[_Batch]) -> Iterator[_Batch]:
    """Reads the next batch while the tokenizer, which releases the GIL, works on this one."""
    with ThreadPoolExecutor(1) as reader:
        pending = reader.submit(next, batches, None)
        while (batch := pending.result()) is not None:
            pending = reader.submit(next, batches, None)
            yield batch


def _build(folder: Path, source: Source, tokenizer: Tokenizer) -> None:
    note(f"Tokenizing {source.name}.")
    skipped = Counts()
    counting = CountingTokenizer(tokenizer)
    dtypes = _dtypes(tokenizer)
    heartbeat = Heartbeat("Tokenized", "sentence")
    counts = np.zeros(len(tokenizer), dtype=np.int64)
    token_total, sentence_total, last_document = 0, 0, -1
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in dtypes}

        def append(name: str, values: Any) -> None:
            files[name].write(np.asarray(values, dtype=dtypes[name]).tobytes())

        for batch in _prefetch(_batches(source, tokenizer, skipped)):
            pieces = counting.pieces(batch.sentences)
            lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
            tokens = np.fromiter(chain.from_iterable(pieces), np.int64, lengths.sum())
            kept, starts_pair = lengths > 0, np.zeros(len(pieces), dtype=bool)
            starts_pair[batch.pair_starts] = [kept[start] and kept[start + 1] for start in batch.pair_starts]
            skipped[_INVISIBLE] += sum(bool(batch.sentences[index].strip()) for index in np.flatnonzero(~kept))
            documents = np.array([last_document, *np.compress(kept, batch.documents)])
            document_starts = np.flatnonzero(np.diff(documents))
            append("tokens", tokens)
            append("sentence_edges", token_total + (np.cumsum(lengths) - lengths)[kept])
            append("document_edges", sentence_total + document_starts)
            append("is_pair", starts_pair[kept][document_starts])
            counts += np.bincount(tokens, minlength=len(counts))
            token_total += len(tokens)
            sentence_total += int(kept.sum())
            last_document = documents[-1]
            heartbeat.add(len(pieces))
        append("sentence_edges", token_total)
        append("document_edges", sentence_total)
        append("counts", counts)
    if not token_total:
        raise InputError(f"There is no text in {source.name}. Give a file that is not empty.")
    if tokenizer.unk_id is not None and token_total == counts[tokenizer.unk_id]:
        raise InputError(f"Nothing in {source.name} is in the vocabulary. {counting.summary}")
    events = [[*event, count] for event, count in skipped.items()]
    write_json(folder / "report.json", {"skipped": events, "unknowns": counting.summary})
