"""How likely each token is among the others. The logs sum to the pseudo-log-likelihood (Salazar et al., 2020)."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from heapq import nlargest, nsmallest
from itertools import groupby
from typing import Any, ClassVar, NamedTuple

import torch
from tokenizers import Encoding
from torch import Tensor

from bertsmith.errors import InputError
from bertsmith.runtime.hardware import Hardware
from bertsmith.store.folder import TrainedBert
from bertsmith.tasks.pretrained.guessing import GUESSES, Guesser, Guesses
from bertsmith.tasks.protocol import PAUSE, Stepwise, Tokens, Window, read_in_windows
from bertsmith.text.counting import CountingTokenizer
from bertsmith.text.windows import overlapping

# Each token costs a pass over its window.
MOST_TOKENS = 10_000
# A word is suspect if the best guesses in its place are ten thousand times as likely.
_SUSPICION, _MOST_SUSPECTS = math.log(10_000), 5
# Among this many guesses, a like spelling counts for up to this many nats.
_CORRECTIONS, _SPELLING_WEIGHT = 200, 15


class _Piece(NamedTuple):
    place: int  # among the ids of the text, or of the pair with its separator
    segment: int
    word: int | None
    start: int
    end: int


class Likelihood:
    """Its windows hide each token in turn, and then each word of several tokens."""

    takes_pieces: ClassVar[bool] = False

    def __init__(self, model: TrainedBert, hardware: Hardware) -> None:
        self._guesser, self._tokenizer, self._length = Guesser(model, hardware), model.tokenizer, model.positions
        self.outputs = model.network.bert.encode

    def _read(self, sides: Sequence[str], spans: Callable[[str], Encoding]) -> tuple[Tokens, list[list[_Piece]]]:
        """The ids, and the pieces of each word."""
        encodings = list(map(spans, sides))
        pieces = (
            _Piece(segment * (len(encodings[0]) + 1) + index, segment, word, *offsets)
            for segment, encoding in enumerate(encodings)
            for index, (word, offsets) in enumerate(zip(encoding.word_ids, encoding.offsets, strict=True))
        )
        words = [list(word) for _, word in groupby(pieces, lambda piece: (piece.segment, piece.word))]
        return Tokens.joined(self._tokenizer, [encoding.ids for encoding in encodings]), words

    def windows(self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]) -> list[Window]:
        tokens, words = self._read(sides, tokenizer.spans)
        if len(tokens.ids) > MOST_TOKENS:
            raise InputError(
                f"The task likelihood takes up to {MOST_TOKENS:,} tokens an input, and this one has "
                f"{len(tokens.ids):,}. Split it into sentences or paragraphs."
            )
        spans = overlapping(len(tokens.ids), self._length - 2)
        remarks[read_in_windows(self._length)] += len(spans) > 1
        whole = {span: tokens.window(self._tokenizer, span, ()) for span in spans}
        owners = [span for span in spans for _ in span.owned]

        def hiding(pieces: list[_Piece]) -> Window:
            span = owners[pieces[0].place]
            after = min(pieces[-1].place + 1, span.end)
            return self._guesser.hiding(whole[span], 1 + pieces[0].place - span.start, 1 + after - span.start)

        singles = [[piece] for word in words for piece in word]
        return list(map(hiding, singles + [word for word in words if len(word) > 1]))

    def read(self, vectors: Tensor) -> Tensor:
        return vectors.clone()

    def answer(
        self, sides: Sequence[str], windows: list[Window], readings: list[Tensor]
    ) -> Stepwise[dict[str, Any]]:
        tokens, words = self._read(sides, self._tokenizer.spans)
        pieces, names = [piece for word in words for piece in word], self._tokenizer.vocabulary.tokens
        truths = [tokens.ids[piece.place] for piece in pieces]
        judged = self._guesser.judged(torch.cat(readings[: len(pieces)]), truths) if pieces else ()
        scored: dict[_Piece, dict[str, Any]] = {}
        for piece, truth, (own, guesses) in zip(pieces, truths, judged, strict=True):
            scored[piece] = {
                "token": names[truth],
                "text": sides[piece.segment][piece.start : piece.end],
                **_place(piece, piece),
                "score": math.exp(own),
                "log_likelihood": own,
                "suggestions": guesses,
            }
            yield PAUSE
        hidden = dict(zip(pieces, readings, strict=False))
        hidden |= zip((word[0] for word in words if len(word) > 1), readings[len(pieces) :], strict=True)
        known = [word for word in words if all(tokens.ids[piece.place] != self._tokenizer.unk_id for piece in word)]
        return {
            "log_likelihood": math.fsum(token["log_likelihood"] for token in scored.values()),
            "suspects": [
                self._suspect(sides, word, [scored[piece] for piece in word], hidden[word[0]])
                for word in _most_doubted(known, scored)
            ],
            "tokens": list(scored.values()),
        }

    def _suspect(
        self, sides: Sequence[str], word: list[_Piece], tokens: list[dict[str, Any]], vector: Tensor
    ) -> dict[str, Any]:
        text = sides[word[0].segment][word[0].start : word[-1].end]
        (guesses,) = self._guesser.guesses(self._guesser.log_probabilities(vector), _CORRECTIONS)
        vocabulary, own = self._tokenizer.vocabulary, [token["token"] for token in tokens]
        others = [
            g for g in guesses if [g["token"]] != own and not vocabulary.continues[vocabulary.ids[g["token"]]]
        ]
        score = math.prod(token["score"] for token in tokens)
        return {
            "text": text,
            **_place(word[0], word[-1]),
            "score": score,
            "suggestions": _spelled_like(text, others),
        }


def _place(first: _Piece, last: _Piece) -> dict[str, int]:
    return {"segment": first.segment, "start": first.start, "end": last.end}


def _log(guess: dict[str, Any]) -> float:
    return math.log(guess["score"]) if guess["score"] else -math.inf


def _most_doubted(words: list[list[_Piece]], scored: dict[_Piece, dict[str, Any]]) -> list[list[_Piece]]:
    """A rare name is unlikely too. A mistake is unlikely where the model is sure of something else."""

    def shortfall(word: list[_Piece]) -> float:
        tokens = (scored[piece] for piece in word)
        rivals = ((token, best) for token in tokens for best in token["suggestions"][:1])
        return sum(
            token["log_likelihood"] - _log(best) for token, best in rivals if best["token"] != token["token"]
        )

    return [word for word in nsmallest(_MOST_SUSPECTS, words, shortfall) if shortfall(word) < -_SUSPICION]


def _spelled_like(text: str, guesses: Guesses) -> Guesses:
    def fit(guess: dict[str, Any]) -> float:
        return (
            _log(guess)
            + _SPELLING_WEIGHT * SequenceMatcher(None, guess["token"].lower(), text[:100].lower()).ratio()
        )

    return nlargest(GUESSES, guesses, fit)
