"""How likely each token is among the others. The logs sum to the pseudo-log-likelihood (Salazar et al., 2020)."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from heapq import nlargest
from itertools import groupby, islice
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.errors import InputError
from bertsmith.runtime.hardware import Hardware
from bertsmith.tasks.fill import GUESSES, Candidates, Guesser, Guesses
from bertsmith.tasks.protocol import PAUSE, Abstaining, JoinedText, Stepwise, Window, read_in_windows
from bertsmith.text.readability import CountingTokenizer
from bertsmith.text.spans import Spans
from bertsmith.text.template import overlapping

# Each token costs a pass over its window, so the window stays as short as BERT's where a model allows more.
MOST_TOKENS, _LONGEST_WINDOW = 10_000, 512
# A word is suspect if the best guesses in its place are ten thousand times as likely.
_SUSPICION, _MOST_SUSPECTS = math.log(10_000), 5
# Among this many guesses, a like spelling counts for up to this many nats.
_CORRECTIONS, _SPELLING_WEIGHT = 200, 15


class _Piece(NamedTuple):
    place: int  # among the ids of the joined text
    token_id: int
    segment: int
    word: int
    start: int
    end: int


_Word = tuple[_Piece, ...]


class Likelihood(Abstaining):
    """A predictor whose windows hide each token in turn."""

    answer_keys = ("log_likelihood", "suspects", "tokens")
    needs_both_texts = False
    takes_pieces: ClassVar[bool] = False

    def __init__(self, model: TrainedBert, hardware: Hardware) -> None:
        self._guesser = Guesser(model, hardware)
        self._tokenizer = model.tokenizer
        self._length = min(model.positions, _LONGEST_WINDOW)
        self.outputs = model.network.bert.encode

    def _read(self, sides: Sequence[str], spans_of: Callable[[str], Spans]) -> tuple[JoinedText, list[_Word]]:
        """The ids, and the pieces of each word."""
        tokenized = [spans_of(side) for side in sides]
        text = JoinedText(self._tokenizer.template, [spans.ids for spans in tokenized])
        pieces = []
        for segment, (spans, first) in enumerate(zip(tokenized, text.starts, strict=True)):
            for n, (start, end) in enumerate(spans.offsets):
                pieces.append(_Piece(first + n, spans.ids[n], segment, spans.word_ids[n], start, end))
        words = [tuple(word) for _, word in groupby(pieces, lambda piece: (piece.segment, piece.word))]
        return text, words

    def windows(self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]) -> list[Window]:
        text, words = self._read(sides, tokenizer.spans)
        if len(text.ids) > MOST_TOKENS:
            raise InputError(
                f"The task likelihood takes up to {MOST_TOKENS:,} tokens an input, and this one has "
                f"{len(text.ids):,}. Split it into sentences or paragraphs."
            )
        spans = overlapping(len(text.ids), text.template.room(self._length))
        remarks[read_in_windows(self._length)] += len(spans) > 1
        whole = {span: text.window(span) for span in spans}
        owners = [span for span in spans for _ in span.owned]

        places = [piece.place for word in words for piece in word]
        rows = [(owners[place], text.row(owners[place], place)) for place in places]
        return [self._guesser.hiding(whole[span], row, row + 1) for span, row in rows]

    def read(self, vectors: Tensor) -> Tensor:
        return vectors.clone()

    def answer(
        self, sides: Sequence[str], windows: list[Window], readings: list[Tensor]
    ) -> Stepwise[dict[str, Any]]:
        _, words = self._read(sides, self._tokenizer.spans)
        pieces = [piece for word in words for piece in word]
        truths = [piece.token_id for piece in pieces]
        names = self._tokenizer.spelling.shown_in_turn(truths)
        judged = self._guesser.judged(torch.cat(readings), truths)
        scored: dict[_Piece, dict[str, Any]] = {}
        for piece, name, (own, guesses) in zip(pieces, names, judged, strict=True):
            scored[piece] = {
                "token": name,
                "text": sides[piece.segment][piece.start : piece.end],
                **_place(piece, piece),
                "score": math.exp(own),
                "log_likelihood": own,
                "suggestions": guesses,
            }
            yield PAUSE
        doubted = _most_doubted([word for word in words if self._is_legible(word)], scored)
        return {
            "log_likelihood": math.fsum(token["log_likelihood"] for token in scored.values()),
            "suspects": (yield from self._suspects(sides, words, doubted, scored)),
            "tokens": list(scored.values()),
        }

    def _suspects(
        self, sides: Sequence[str], words: list[_Word], doubted: list[_Word], scored: dict[_Piece, dict[str, Any]]
    ) -> Stepwise[list[dict[str, Any]]]:
        """A typo makes its neighbours unlikely too. So the worst word is corrected, and the others judged again."""
        spelled = {word: [piece.token_id for piece in word] for word in words}
        suspects: list[dict[str, Any]] = []
        while doubted and len(suspects) < _MOST_SUSPECTS:
            windows = [window for word in doubted for window in self._hiding(sides, spelled, word)]
            readings = iter((yield windows))
            shortfalls, vectors = {}, {}
            for word in doubted:
                *of_pieces, vectors[word] = islice(readings, len(word) + 1)
                judged = self._guesser.judged(torch.cat(of_pieces), spelled[word], 1)
                shortfalls[word] = sum(_shortfall(own, guesses) for own, guesses in judged)
            doubted = sorted(
                (word for word in doubted if shortfalls[word] > _SUSPICION), key=shortfalls.__getitem__
            )
            if doubted:
                worst = doubted.pop()
                text = sides[worst[0].segment][worst[0].start : worst[-1].end]
                corrections = self._corrections(text, spelled[worst], vectors[worst])
                spelled[worst] = [index for index, _ in corrections[:1]] or spelled[worst]
                score = math.prod(scored[piece]["score"] for piece in worst)
                suggestions = self._guesser.named(corrections)
                suspects.append(
                    {"text": text, **_place(worst[0], worst[-1]), "score": score, "suggestions": suggestions}
                )
        return suspects

    def _hiding(self, sides: Sequence[str], spelled: dict[_Word, list[int]], hidden: _Word) -> list[Window]:
        """Windows that hide each token of a word, and then the whole word, in the text as it is now spelled."""
        ids: list[list[int]] = [[] for _ in sides]
        for word, own in spelled.items():
            if word is hidden:
                offset = len(ids[word[0].segment])
            ids[word[0].segment] += own
        for side, own in zip(sides, ids, strict=True):
            # A model expects punctuation at the end, and would take the last word for a mistake in its place.
            if side.rstrip()[-1:].isalnum():
                own.append(self._tokenizer.mask_id)
        text = JoinedText(self._tokenizer.template, ids)
        first = text.starts[hidden[0].segment] + offset
        spans = overlapping(len(text.ids), text.template.room(self._length))
        windows = []
        for start, size in [*((first + n, 1) for n in range(len(hidden))), (first, len(hidden))]:
            span = next(span for span in spans if start in span.owned)
            rows = text.row(span, start), text.row(span, min(start + size, span.end))
            windows.append(self._guesser.hiding(text.window(span), *rows))
        return windows

    def _is_legible(self, word: _Word) -> bool:
        """Whether it is neither white space nor unknown to the vocabulary."""
        return word[0].start < word[-1].end and all(piece.token_id != self._tokenizer.unk_id for piece in word)

    def _corrections(self, text: str, own: list[int], vector: Tensor) -> Candidates:
        """The best tokens for a word's place, by their probability and by how like the word they are spelled."""
        (candidates,) = self._guesser.best(self._guesser.log_probabilities(vector), _CORRECTIONS)
        spelling = self._tokenizer.spelling
        # What replaces a word stands apart from the word before it, or is attached to that, as the word itself is.
        others = [
            (index, value)
            for index, value in candidates
            if [index] != own and spelling.follows_space(index) == spelling.follows_space(own[0])
        ]

        def fit(candidate: tuple[int, float]) -> float:
            likeness = SequenceMatcher(None, spelling.shown(candidate[0]).lower(), text[:100].lower()).ratio()
            return candidate[1] + _SPELLING_WEIGHT * likeness

        return nlargest(GUESSES, others, fit)


def _place(first: _Piece, last: _Piece) -> dict[str, int]:
    return {"segment": first.segment, "start": first.start, "end": last.end}


def _shortfall(own: float, guesses: Guesses) -> float:
    """In nats, how much likelier the best guess is than the token itself."""
    return max([0.0, *(math.log(best["score"]) - own for best in guesses[:1] if best["score"])])


def _most_doubted(words: list[_Word], scored: dict[_Piece, dict[str, Any]]) -> list[_Word]:
    """A rare name is unlikely too. A mistake is unlikely where the model is sure of something else."""

    def shortfall(word: _Word) -> float:
        return sum(_shortfall(scored[piece]["log_likelihood"], scored[piece]["suggestions"]) for piece in word)

    return [word for word in nlargest(2 * _MOST_SUSPECTS, words, shortfall) if shortfall(word) > _SUSPICION]
