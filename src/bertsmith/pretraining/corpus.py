"""The tokenized corpus: its cache on disk, its subsets, and its split into training and validation text.

A corpus is tokenized once, into arrays that are then memory-mapped. A subset is a list of chunks. A chunk is a
range of consecutive sentences, and the unit of shuffling and splitting. No duplicate is on both sides of the split.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bertsmith.data.texts import Source
from bertsmith.errors import InputError
from bertsmith.files.atomic import write_json
from bertsmith.files.cache import Entry, cached
from bertsmith.files.lines import read_object
from bertsmith.files.paths import hash_values
from bertsmith.indexing import Ints
from bertsmith.notes import Counts, Event, Heartbeat, counted, note, warn, warn_counts
from bertsmith.text.learning import split_sentences
from bertsmith.text.tokenizer import CountingTokenizer, Tokenizer

Hashes = NDArray[np.uint64]

# Raise it when the files, or the way that text becomes sentences, change.
_CACHE_VERSION = 4
_BATCH_CHARACTERS = 2**19
_INVISIBLE = Event("invisible_sentence", "Skipped {counted} with only invisible characters.", "sentence")
_MIN_CHUNK_TOKENS, _MAX_CHUNK_TOKENS = 512, 2048
_VALID_FRACTION = 0.05
_MAX_VALID_TOKENS = 2**16
# A smaller corpus needs all of its text, and what it could spare would measure nothing.
MIN_TOKENS_TO_SPLIT = 10_000
# A shorter sentence, such as "Thank you.", is a duplicate only if its neighbours are duplicates too.
_MIN_DISTINCTIVE_TOKENS = 16
_HASH_BATCH_TOKENS = 2**18
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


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


@dataclass(frozen=True)
class CorpusPart:
    """A subset of a corpus. Chunk c is the sentences from `starts[c]` up to `ends[c]`, in the corpus's order."""

    corpus: Corpus
    starts: Ints
    ends: Ints

    @staticmethod
    def whole(corpus: Corpus) -> "CorpusPart":
        """All of the corpus, in chunks of about equal size. Only a long document is split across chunks."""
        total = len(corpus.tokens)
        size = min(_MAX_CHUNK_TOKENS, max(_MIN_CHUNK_TOKENS, total // 200))
        cuts = np.searchsorted(corpus.sentence_edges, np.arange(0, total, size), side="right") - 1
        documents = corpus.document_of(cuts)
        first, past = corpus.document_edges[documents], corpus.document_edges[documents + 1]
        document_tokens = corpus.sentence_edges[past] - corpus.sentence_edges[first]
        stays_whole = corpus.is_pair[documents] | (document_tokens <= size)
        starts = np.unique(np.where(stays_whole, first, cuts))
        return CorpusPart(corpus, starts, np.append(starts[1:], corpus.sentences))

    @cached_property
    def tokens(self) -> int:
        edges = self.corpus.sentence_edges
        return int((edges[self.ends] - edges[self.starts]).sum())

    @property
    def sentences(self) -> int:
        return int(self._sentences_before[-1])

    def chunk_tokens(self) -> Iterator[Ints]:
        """Yields the token ids of each chunk."""
        edges = self.corpus.sentence_edges
        for start, end in zip(edges[self.starts], edges[self.ends], strict=True):
            yield self.corpus.tokens[start:end]

    def token_counts(self) -> Ints:
        counts = np.zeros_like(self.corpus.counts)
        for ids in self.chunk_tokens():
            np.add.at(counts, ids, 1)
        return counts

    def has(self, sentences: Ints) -> NDArray[np.bool_]:
        chunks = self.starts.searchsorted(sentences, side="right") - 1
        return (chunks >= 0) & (sentences < self.ends[chunks])

    def select(self, chunks: Ints) -> "CorpusPart":
        return CorpusPart(self.corpus, self.starts[chunks], self.ends[chunks])

    def sample(self, tokens: float) -> "CorpusPart":
        """Evenly spaced chunks that hold about this many tokens."""
        return self.select(self.spaced_chunks(tokens))

    def spaced_chunks(self, tokens: float) -> Ints:
        count = min(len(self.starts), max(1, round(len(self.starts) * tokens / self.tokens)))
        return (2 * np.arange(count) + 1) * len(self.starts) // (2 * count)

    def without(self, sentences: Ints) -> "CorpusPart":
        cuts = np.unique(np.concatenate([self.starts, sentences, sentences + 1, self.ends]))
        kept = self.has(cuts[:-1]) & ~np.isin(cuts[:-1], sentences)
        return CorpusPart(self.corpus, cuts[:-1][kept], cuts[1:][kept])

    def without_keys(self, keys: Hashes) -> "CorpusPart":
        """Removes the sentences that have these `sentence_keys`."""
        return self.without(find_sentences(self.corpus, keys)[0]) if len(keys) else self

    def complement(self) -> "CorpusPart":
        starts = np.append(0, self.ends)
        ends = np.append(self.starts, self.corpus.sentences)
        return CorpusPart(self.corpus, starts[starts < ends], ends[starts < ends])

    def by_document(self) -> "CorpusPart":
        """The same sentences, with the chunks also cut where a document ends."""
        edges = self.corpus.document_edges
        starts, ends = [], []
        for start, end in zip(self.starts, self.ends, strict=True):
            inner = edges[edges.searchsorted(start, side="right") : edges.searchsorted(end)]
            starts += [start, *inner]
            ends += [*inner, end]
        return CorpusPart(self.corpus, np.array(starts), np.array(ends))

    def index_of(self, sentence: int) -> int:
        """How many of the subset's sentences come before this sentence of the corpus."""
        chunk = int(self.starts.searchsorted(sentence, side="right")) - 1
        if chunk < 0:
            return 0
        return int(self._sentences_before[chunk] + min(sentence, self.ends[chunk]) - self.starts[chunk])

    def sentence_at(self, index: int) -> tuple[int, int]:
        """The inverse of `index_of`. Returns the sentence, and the end of its chunk."""
        chunk = int(self._sentences_before.searchsorted(index, side="right")) - 1
        return int(self.starts[chunk] + index - self._sentences_before[chunk]), int(self.ends[chunk])

    @cached_property
    def _sentences_before(self) -> Ints:
        return np.concatenate([[0], np.cumsum(self.ends - self.starts)])


def hold_out(corpus: Corpus, fraction: float | None = None) -> tuple[CorpusPart, CorpusPart | None]:
    """Returns the training and the validation text. The split needs no seed, so any two runs are comparable."""
    whole = CorpusPart.whole(corpus)
    if repeated := count_duplicate_documents(corpus):
        warn(f"{repeated:,} of the {counted(corpus.documents, 'document')} repeat an earlier one.")
    if fraction and len(whole.starts) > 1:
        chunks = whole.spaced_chunks(fraction * whole.tokens)[: len(whole.starts) - 1]
    elif whole.tokens >= MIN_TOKENS_TO_SPLIT and len(whole.starts) >= 10:
        chunks = whole.spaced_chunks(min(_VALID_FRACTION * whole.tokens, _MAX_VALID_TOKENS))
    else:
        return whole, None

    valid = whole.select(chunks)
    documents = valid.by_document()
    document_keys = [sentence_keys(corpus, *ends) for ends in zip(documents.starts, documents.ends, strict=True)]
    copies, copy_keys = find_sentences(corpus, np.concatenate(document_keys))
    if len(copies) == valid.sentences:
        return whole.select(np.delete(np.arange(len(whole.starts)), chunks)), valid

    # Some of these sentences also occur elsewhere. Their copies must leave the training text too, so a document
    # is held out only if that costs little enough.
    budget = max(valid.tokens, (fraction or _VALID_FRACTION) * whole.tokens)
    keys, key_of_copy = np.unique(copy_keys, return_inverse=True)
    key_costs = np.bincount(key_of_copy, corpus.sentence_edges[copies + 1] - corpus.sentence_edges[copies])
    is_held_out = np.zeros(len(keys), bool)
    chosen: list[int] = []
    spent = 0
    # The order of their hashes is as good as random, and always the same.
    for document in np.argsort([own[0] for own in document_keys], kind="stable"):
        own = np.unique(keys.searchsorted(document_keys[document]))
        cost = key_costs[own[~is_held_out[own]]].sum()
        allowed = budget if chosen else max(budget, whole.tokens / 2)
        if cost > 0 and spent + cost <= allowed:
            chosen.append(document)
            is_held_out[own] = True
            spent += cost
    if not chosen:
        return whole, None

    valid = documents.select(np.sort(chosen))
    train = whole.without(copies[is_held_out[key_of_copy]])
    if dropped := whole.tokens - train.tokens - valid.tokens:
        warn(f"Left {counted(dropped, 'token')} out of training, as they duplicate the held-out text.")
    return train, valid


def sentence_keys(corpus: Corpus, start: int, end: int) -> Hashes:
    """A hash for each sentence of this range, which is equal for duplicates."""
    first, past = max(start - 1, 0), min(end + 1, corpus.sentences)
    hashes = _sentence_hashes(corpus, first, past)
    documents = corpus.document_of(np.arange(first, past))
    same_document = documents[1:] == documents[:-1]

    with_neighbours = hashes.copy()
    with_neighbours[1:] += _mix(hashes[:-1]) * same_document
    with_neighbours[:-1] += _mix(_mix(hashes[1:])) * same_document
    lengths = np.diff(corpus.sentence_edges[first : past + 1])
    is_distinctive = (lengths >= _MIN_DISTINCTIVE_TOKENS) & ~corpus.is_pair[documents]
    return np.where(is_distinctive, hashes, with_neighbours)[start - first : end - first]


def all_sentence_keys(corpus: Corpus, limit: int) -> Hashes:
    """The keys of the corpus's first `limit` sentences."""
    ranges = takewhile(lambda sentences: sentences[0] < limit, _sentence_ranges(corpus))
    return np.concatenate([sentence_keys(corpus, start, end) for start, end in ranges])[:limit]


def find_sentences(corpus: Corpus, keys: Hashes) -> tuple[Ints, Hashes]:
    """Returns all the sentences that have one of these keys, and the key of each."""
    wanted = np.unique(keys)
    sentences, their_keys = [], []
    for start, end in _sentence_ranges(corpus):
        range_keys = sentence_keys(corpus, start, end)
        nearest = wanted[wanted.searchsorted(range_keys) % len(wanted)]
        found = np.flatnonzero(nearest == range_keys)
        sentences.append(start + found)
        their_keys.append(range_keys[found])
    return np.concatenate(sentences), np.concatenate(their_keys)


def count_duplicate_documents(corpus: Corpus) -> int:
    """How many documents repeat an earlier one."""
    hashes = np.zeros(corpus.documents, np.uint64)
    for start, end in _sentence_ranges(corpus):
        documents = corpus.document_of(np.arange(start, end))
        edges = corpus.document_edges[documents[0] : documents[-1] + 2]
        np.add.at(hashes, documents, _positional_hashes(_sentence_hashes(corpus, start, end), edges, start))
    hashes.sort()
    return int((hashes[1:] == hashes[:-1]).sum())


def _sentence_ranges(corpus: Corpus) -> Iterator[tuple[int, int]]:
    """Yields a bounded range of sentences at a time, so that memory does not grow with the corpus."""
    start = 0
    while start < corpus.sentences:
        end = int(corpus.sentence_edges.searchsorted(corpus.sentence_edges[start] + _HASH_BATCH_TOKENS))
        end = min(end, corpus.sentences)
        yield start, end
        start = end


def _sentence_hashes(corpus: Corpus, start: int, end: int) -> Hashes:
    edges = corpus.sentence_edges[start : end + 1]
    tokens = corpus.tokens[edges[0] : edges[-1]]
    return np.add.reduceat(_positional_hashes(tokens, edges, int(edges[0])), edges[:-1] - edges[0])


def _positional_hashes(values: NDArray[np.integer], edges: Ints, first: int) -> Hashes:
    """Hashes each value with its position in its group. The values start at `first`, and the groups at `edges`."""
    clipped = np.clip(edges, first, first + len(values))
    positions = np.arange(first, first + len(values)) - np.repeat(edges[:-1], np.diff(clipped))
    return _mix(values.astype(np.uint64) + ((positions.astype(np.uint64) + np.uint64(1)) << np.uint64(32)))


def _mix(values: Hashes) -> Hashes:
    """Spreads each bit over the whole number, so that sums of the results do not collide."""
    for _ in range(2):
        values = values * _HASH_MULTIPLIER
        values ^= values >> np.uint64(32)
    return values
