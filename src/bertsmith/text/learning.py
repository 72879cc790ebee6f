"""Learning a vocabulary from a corpus, and splitting its paragraphs into sentences.

The same text always gives the same vocabulary.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import sentencex
from tokenizers import models, trainers

from bertsmith.errors import InputError
from bertsmith.files.lines import last_break
from bertsmith.notes import counted, option, warn
from bertsmith.text.vocabulary import (
    CONTINUATION,
    WORD_VOCAB_SPECIALS,
    Specials,
    Vocabulary,
    bert_backend,
    whitespace_vocabulary,
    without_surrogates,
)

KINDS = ("wordpiece", "word", "char", "whitespace")
MOST_TOKENS = 1_000_000
_SAMPLE_CHARACTERS = 2**24
_COUNTING_BATCH = 2**20
_MIN_DEFAULT_SIZE, _MAX_DEFAULT_SIZE = 2**11, 2**15
_RARE = 1e-6  # a character with a smaller fraction of the corpus may be left out
# Longer words are really phrases, as in ordinary Chinese.
_MAX_MEAN_WORD_BYTES = 20
# The sentence splitter's time grows with the square of a chunk in which a quote is never closed.
_CHUNK = 4096


def _scan_corpus(texts: Iterable[str]) -> tuple[list[str], dict[str, int]]:
    """Returns a bounded sample that is spread evenly over the corpus, and the count of each character."""
    sample: list[str] = []
    uncounted: list[str] = []
    counts = np.zeros(0x110000, dtype=np.int64)
    stride, sample_size, uncounted_size = 1, 0, 0

    def count() -> None:
        found = np.bincount(np.frombuffer("".join(uncounted).encode("utf-32-le"), dtype="<u4"))
        counts[: len(found)] += found
        uncounted.clear()

    for index, text in enumerate(piece for whole in texts for piece in split_chunks(without_surrogates(whole))):
        uncounted.append(text + " ")
        uncounted_size += len(text)
        if uncounted_size > _COUNTING_BATCH:
            count()
            uncounted_size = 0
        if index % stride == 0:
            sample.append(text)
            sample_size += len(text)
            if sample_size > _SAMPLE_CHARACTERS:
                sample, stride = sample[::2], 2 * stride
                sample_size = sum(map(len, sample))
    count()
    return sample, {chr(code): int(counts[code]) for code in np.flatnonzero(counts)}


class _Alphabet:
    """The corpus's characters once normalized, commonest first."""

    def __init__(self, characters: dict[str, int], blank: Vocabulary) -> None:
        backend = bert_backend(models.WordPiece(), blank)
        normalize = backend.normalizer.normalize_str
        self.counts: Counter[str] = Counter()
        for character, count in characters.items():
            for normalized in normalize(character).replace(" ", ""):
                self.counts[normalized] += count
        self.total = self.counts.total()
        self.words = max(1, characters.get(" ", 0))
        self.ranked = sorted(self.counts, key=lambda character: (-self.counts[character], character))
        # Hanzi and punctuation always stand alone, so they need no `##` form.
        self._standalone = {
            c for c in self.ranked if len(backend.pre_tokenizer.pre_tokenize_str(normalize(f"a{c}"))) > 1
        }

    def tokens(self, characters: list[str]) -> list[str]:
        return sorted(characters) + sorted(CONTINUATION + c for c in characters if c not in self._standalone)

    def without_rare(self, size: int) -> list[str]:
        """All characters, unless rare ones from foreign names and formulas would crowd out word pieces."""
        is_chinese = sum(self.counts[c] for c in self._standalone if c.isalpha()) > self.total / 10
        if is_chinese or len(self.tokens(self.ranked)) <= size / 10:
            return self.ranked
        return [character for character in self.ranked if self.counts[character] >= _RARE * self.total]

    def truncate(self, characters: list[str], room: int) -> list[str]:
        """The first characters, as many as have at most `room` tokens."""
        sizes = np.cumsum([1 if character in self._standalone else 2 for character in characters])
        return characters[: np.searchsorted(sizes, room, side="right")]


def learn_vocabulary(
    texts: Iterable[str], name: str, kind: str, size: int | None, cased: bool, min_count: int = 1
) -> Vocabulary:
    if kind == "whitespace":
        return _learn_whitespace(texts, name, size or MOST_TOKENS, min_count)
    sample, character_counts = _scan_corpus(texts)
    blank = Vocabulary((), lowercase=not cased)
    alphabet = _Alphabet(character_counts, blank)
    if not alphabet.total:
        raise _no_text(name)
    if kind == "word":
        trainer = trainers.WordLevelTrainer(
            vocab_size=size or _MAX_DEFAULT_SIZE, special_tokens=list(blank.specials), show_progress=False
        )
        tokens = _train(sample, models.WordLevel(), trainer, blank)
    elif kind == "char":
        room = size - len(blank.specials) if size else 2 * len(alphabet.ranked)
        tokens = [*blank.specials, *alphabet.tokens(alphabet.truncate(alphabet.ranked, room))]
    else:
        tokens = _learn_word_pieces(sample, alphabet, blank, size)
    if size and len(tokens) < size:
        warn(f"The text has only enough for {len(tokens):,} of the {size:,} tokens that were asked for.")
    if kind != "word" and (lost := alphabet.counts.keys() - set(tokens)):
        coverage = 1 - sum(alphabet.counts[character] for character in lost) / alphabet.total
        warn(
            f"Character coverage is {math.floor(coverage * 1e4) / 1e4:.2%}: the vocabulary leaves out the "
            f"{counted(len(lost), 'rarest character')}. A larger {option('vocab_size')} keeps more."
        )
    return replace(blank, lines=tuple(tokens))


def _no_text(name: str) -> InputError:
    return InputError(f"There is no text in {name}. Give a file that is not empty.")


def _learn_whitespace(texts: Iterable[str], name: str, size: int, min_count: int) -> Vocabulary:
    """Words in BERT-pytorch's order: by frequency, and then alphabetically."""
    counts = Counter(chain.from_iterable(without_surrogates(text).split() for text in texts))
    for special in WORD_VOCAB_SPECIALS:
        del counts[special]
    if not counts:
        raise _no_text(name)
    ranked = sorted(word for word, count in counts.items() if count >= min_count)
    ranked.sort(key=counts.__getitem__, reverse=True)
    if not ranked:
        raise InputError(f"No word occurs {min_count:,} times in {name}. Give a lower {option('min_count')}.")
    words = ranked[: size - len(WORD_VOCAB_SPECIALS)]
    if len(words) < len(counts):
        lost = 1 - sum(counts[word] for word in words) / counts.total()
        warn(f"Left out the {counted(len(counts) - len(words), 'rarest word')}, {lost:.2%} of the text.")
    if all(counts[token] == 1 for token in Specials()):
        warn(
            f"{name} looks like a vocabulary, and as a corpus its tokens get other ids. To keep them, give the "
            f"file itself to {option('vocab')}, or to `bert -v`."
        )
    if sum(len(word.encode()) * count for word, count in counts.items()) > _MAX_MEAN_WORD_BYTES * counts.total():
        warn(
            f"There are few spaces in {name}, so whole phrases became tokens. Put spaces between its words, or "
            "use `bertsmith vocab --kind wordpiece`, which needs none."
        )
    return whitespace_vocabulary(words)


def _learn_word_pieces(sample: list[str], alphabet: _Alphabet, blank: Vocabulary, size: int | None) -> list[str]:
    # The default size grows with the square root of the number of words, so that rarer pieces are still seen often.
    default = min(max(_MIN_DEFAULT_SIZE, 2 ** int(math.log2(16 * math.sqrt(alphabet.words)))), _MAX_DEFAULT_SIZE)
    characters = alphabet.without_rare(size or default)
    size = size or max(default, len(alphabet.tokens(characters)) + default // 2)
    characters = alphabet.truncate(characters, size - len(blank.specials))
    # The trainer numbers `##` forms in hash order and breaks ties by number. Passing them sorted fixes both.
    first_tokens = [*blank.specials, *alphabet.tokens(characters)]
    trainer = trainers.WordPieceTrainer(
        vocab_size=size,
        special_tokens=first_tokens,
        initial_alphabet=characters,
        limit_alphabet=len(characters),
        show_progress=False,
    )
    tokens = _train(sample, models.WordPiece(), trainer, blank)[:size]
    return tokens + alphabet.tokens(alphabet.truncate(alphabet.ranked[len(characters) :], size - len(tokens)))


def _train(sample: list[str], model: models.Model, trainer: trainers.Trainer, blank: Vocabulary) -> list[str]:
    backend = bert_backend(model, blank)
    backend.train_from_iterator(sample, trainer)
    ids = backend.get_vocab(with_added_tokens=False)
    return sorted(ids, key=ids.__getitem__)


def split_chunks(text: str) -> Iterator[str]:
    """Cuts a text into chunks of bounded size, between sentences or else between words."""
    start = 0
    while len(text) - start > _CHUNK:
        end = start + last_break(text[start : start + _CHUNK])
        yield text[start:end]
        start = end
    yield text[start:]


def split_sentences(paragraph: str, only_at_spaces: bool = False) -> list[str]:
    # The English rules know the Chinese stops too, so mixed text needs no guess at its language.
    found = (sentencex.segment("en", chunk) for chunk in split_chunks(without_surrogates(paragraph)))
    sentences = [sentence for sentences in found for sentence in sentences]
    return list(_rejoin_unspaced(sentences)) if only_at_spaces else sentences


def _rejoin_unspaced(sentences: list[str]) -> Iterator[str]:
    """Undoes each cut that has no space on either side."""
    parts: list[str] = []
    for sentence in filter(None, sentences):
        if parts and (parts[-1][-1].isspace() or sentence[0].isspace()):
            yield "".join(parts)
            parts = []
        parts.append(sentence)
    if parts:
        yield "".join(parts)
