"""How likely each token is among the others. The logs sum to the pseudo-log-likelihood (Salazar et al., 2020)."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from heapq import nlargest, nsmallest
from itertools import groupby
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from bertsmith.errors import InputError
from bertsmith.runtime.hardware import Hardware
from bertsmith.store.folder import TrainedBert
from bertsmith.tasks.pretrained.guessing import GUESSES, Guesser, Guesses
from bertsmith.tasks.protocol import PAUSE, JoinedText, Stepwise, Window, read_in_windows
from bertsmith.text.counting import CountingTokenizer
from bertsmith.text.spans import Spans
from bertsmith.text.windows import overlapping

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


class Likelihood:
    """A predictor whose windows hide each token in turn, and then each word of several tokens."""

    takes_pieces: ClassVar[bool] = False

    def __init__(self, model: TrainedBert, hardware: Hardware) -> None:
        self._guesser = Guesser(model, hardware)
        self._tokenizer = model.tokenizer
        self._length = min(model.positions, _LONGEST_WINDOW)
        self.outputs = model.network.bert.encode

    def _read(
        self, sides: Sequence[str], spans_of: Callable[[str], Spans]
    ) -> tuple[JoinedText, list[list[_Piece]]]:
        """The ids, and the pieces of each word."""
        tokenized = [spans_of(side) for side in sides]
        text = JoinedText(self._tokenizer.template, [spans.ids for spans in tokenized])
        pieces = []
        for segment, (spans, first) in enumerate(zip(tokenized, text.starts, strict=True)):
            for n, (start, end) in enumerate(spans.offsets):
                pieces.append(_Piece(first + n, spans.ids[n], segment, spans.word_ids[n], start, end))
        words = [list(word) for _, word in groupby(pieces, lambda piece: (piece.segment, piece.word))]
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

        def hiding(pieces: list[_Piece]) -> Window:
            span = owners[pieces[0].place]
            after = min(pieces[-1].place + 1, span.end)
            return self._guesser.hiding(whole[span], text.row(span, pieces[0].place), text.row(span, after))

        singles = [[piece] for word in words for piece in word]
        split_words = [word for word in words if len(word) > 1]
        return [hiding(pieces) for pieces in singles + split_words]

    def read(self, vectors: Tensor) -> Tensor:
        return vectors.clone()

    def answer(
        self, sides: Sequence[str], windows: list[Window], readings: list[Tensor]
    ) -> Stepwise[dict[str, Any]]:
        _, words = self._read(sides, self._tokenizer.spans)
        pieces = [piece for word in words for piece in word]
        truths = [piece.token_id for piece in pieces]
        names = self._tokenizer.spelling.shown_in_turn(truths)
        judged = self._guesser.judged(torch.cat(readings[: len(pieces)]), truths) if pieces else ()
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
        # By its first piece, the vector of the one mask that stood for each word.
        vectors = dict(zip(pieces, readings, strict=False))
        vectors |= zip((word[0] for word in words if len(word) > 1), readings[len(pieces) :], strict=True)
        doubted = _most_doubted([word for word in words if self._is_legible(word)], scored)
        return {
            "log_likelihood": math.fsum(token["log_likelihood"] for token in scored.values()),
            "suspects": [self._suspect(sides, word, scored, vectors[word[0]]) for word in doubted],
            "tokens": list(scored.values()),
        }

    def _is_legible(self, word: list[_Piece]) -> bool:
        """Whether it is neither white space nor unknown to the vocabulary."""
        return word[0].start < word[-1].end and all(piece.token_id != self._tokenizer.unk_id for piece in word)

    def _suspect(
        self, sides: Sequence[str], word: list[_Piece], scored: dict[_Piece, dict[str, Any]], vector: Tensor
    ) -> dict[str, Any]:
        text = sides[word[0].segment][word[0].start : word[-1].end]
        (candidates,) = self._guesser.best(self._guesser.log_probabilities(vector), _CORRECTIONS)
        own = [piece.token_id for piece in word]
        # What replaces a word stands apart from the word before it, or is attached to that, as the word itself is.
        follows_space = self._tokenizer.spelling.follows_space
        others = [
            (index, value)
            for index, value in candidates
            if [index] != own and follows_space(index) == follows_space(own[0])
        ]
        return {
            "text": text,
            **_place(word[0], word[-1]),
            "score": math.prod(scored[piece]["score"] for piece in word),
            "suggestions": _spelled_like(text, self._guesser.named(others)),
        }


def _place(first: _Piece, last: _Piece) -> dict[str, int]:
    return {"segment": first.segment, "start": first.start, "end": last.end}


def _log(guess: dict[str, Any]) -> float:
    return math.log(guess["score"]) if guess["score"] else -math.inf


def _most_doubted(words: list[list[_Piece]], scored: dict[_Piece, dict[str, Any]]) -> list[list[_Piece]]:
    """A rare name is unlikely too. A mistake is unlikely where the model is sure of something else."""

    def shortfall(word: list[_Piece]) -> float:
        total = 0.0
        for piece in word:
            token = scored[piece]
            for best in token["suggestions"][:1]:
                if best["token"] != token["token"]:
                    total += token["log_likelihood"] - _log(best)
        return total

    return [word for word in nsmallest(_MOST_SUSPECTS, words, shortfall) if shortfall(word) < -_SUSPICION]


def _spelled_like(text: str, guesses: Guesses) -> Guesses:
    def fit(guess: dict[str, Any]) -> float:
        likeness = SequenceMatcher(None, guess["token"].lower(), text[:100].lower()).ratio()
        return _log(guess) + _SPELLING_WEIGHT * likeness

    return nlargest(GUESSES, guesses, fit)
