"""The task `likelihood`: how likely each token is when it is masked, and which words may be typos.

The tokens' log probabilities sum to the pseudo-log-likelihood (Salazar et al., 2020).
"""

import math
from collections.abc import Sequence
from difflib import SequenceMatcher
from heapq import nlargest
from itertools import groupby, islice
from typing import NamedTuple

import torch
from torch import Tensor

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.errors import InputError
from bertsmith.notes import Counts
from bertsmith.results import Guess, Prediction, ScoredToken, Suspect
from bertsmith.tasks.fill import GUESSES, Candidates, MaskedWordHead, to_candidates
from bertsmith.tasks.predictor import WINDOWED, JoinedText, Predictor, Steps, Window
from bertsmith.text.template import overlapping
from bertsmith.text.tokenizer import CountingTokenizer

# Each token costs a pass over its window, so the window stays as short as BERT's where a model allows more.
_MAX_TOKENS, _MAX_WINDOW = 10_000, 512
# A word is suspect if the best guesses in its place are ten thousand times as likely.
_SUSPECT_GAP, _MAX_SUSPECTS = math.log(10_000), 5
# Corrections are picked from this many guesses, and a similar spelling counts for up to this many nats.
_CORRECTIONS, _SPELLING_WEIGHT = 200, 15


class _Token(NamedTuple):
    id: int
    segment: int
    word: int
    start: int
    end: int
    position: int  # in its segment. It tells apart two equal bytes of one character


_Word = tuple[_Token, ...]


class Likelihood(Predictor):
    keys = ("log_likelihood", "suspects", "tokens")
    reads_ahead = False
    needs_both_texts = False

    def __init__(self, model: TrainedBert) -> None:
        self._head = MaskedWordHead(model)
        self._tokenizer = model.tokenizer
        self._length = min(model.positions, _MAX_WINDOW)
        self.forward = model.network.bert.encode

    def encode(self, texts: Sequence[str], tokenizer: CountingTokenizer, counts: Counts) -> list[Window]:
        """Returns a window for each token, in which that token is masked."""
        segments = [tokenizer.spans(text).ids for text in texts]
        text = JoinedText(self._tokenizer.template, segments)
        if len(text.ids) > _MAX_TOKENS:
            raise InputError(
                f"The task likelihood takes up to {_MAX_TOKENS:,} tokens an input, and this one has "
                f"{len(text.ids):,}. Split it into sentences or paragraphs."
            )
        if len(text.ids) > self._tokenizer.template.room(self._length):
            counts[WINDOWED.about(self._length)] += 1
        indices = [start + n for start, ids in zip(text.starts, segments, strict=True) for n in range(len(ids))]
        return self._masked_windows(text, [(index, index + 1) for index in indices])

    def _masked_windows(self, text: JoinedText, ranges: list[tuple[int, int]]) -> list[Window]:
        """Returns a window for each range of the text's tokens, with one mask in place of that range."""
        spans = overlapping(len(text.ids), self._tokenizer.template.room(self._length))
        unmasked = {span: text.window(span) for span in spans}
        owners = [span for span in spans for _ in span.owned]
        windows = []
        for start, end in ranges:
            span = owners[start]
            windows.append(
                self._head.mask(unmasked[span], text.row(span, start), text.row(span, min(end, span.end)))
            )
        return windows

    def reduce(self, outputs: Tensor) -> Tensor:
        return outputs.clone()

    def decode_in_steps(
        self, texts: Sequence[str], windows: list[Window], outputs: list[Tensor]
    ) -> Steps[Prediction]:
        tokens = []
        for segment, spans in enumerate(map(self._tokenizer.spans, texts)):
            for n, (start, end) in enumerate(spans.offsets):
                tokens.append(_Token(spans.ids[n], segment, spans.word_ids[n], start, end, n))
        ids = [token.id for token in tokens]
        names = self._tokenizer.spelling.shown_sequence(ids)
        scored: dict[_Token, ScoredToken] = {}
        for token, name, (own, guesses) in zip(
            tokens, names, self._head.score(torch.cat(outputs), ids), strict=True
        ):
            scored[token] = {
                "token": name,
                "text": texts[token.segment][token.start : token.end],
                "segment": token.segment,
                "start": token.start,
                "end": token.end,
                "score": math.exp(own),
                "log_likelihood": own,
                "suggestions": guesses,
            }
            yield []
        return {
            "log_likelihood": math.fsum(token["log_likelihood"] for token in scored.values()),
            "suspects": (yield from self._suspects(texts, scored)),
            "tokens": list(scored.values()),
        }

    def _suspects(self, texts: Sequence[str], scored: dict[_Token, ScoredToken]) -> Steps[list[Suspect]]:
        """A typo makes its neighbours unlikely too. So the worst word is corrected, and the others scored again."""
        words = [tuple(word) for _, word in groupby(scored, lambda token: (token.segment, token.word))]
        spelling = {word: [token.id for token in word] for word in words}
        gaps = {
            word: sum(_gap(scored[token]["log_likelihood"], scored[token]["suggestions"]) for token in word)
            for word in words
            if self._is_legible(word)
        }
        doubted = [
            word for word in nlargest(2 * _MAX_SUSPECTS, gaps, gaps.__getitem__) if gaps[word] > _SUSPECT_GAP
        ]
        suspects: list[Suspect] = []
        while doubted and len(suspects) < _MAX_SUSPECTS:
            windows = [window for word in doubted for window in self._mask_word(texts, spelling, word)]
            outputs = iter((yield from self.run(windows)))
            vectors = {}
            for word in doubted:
                *of_tokens, vectors[word] = islice(outputs, len(word) + 1)
                scores = self._head.score(torch.cat(of_tokens), spelling[word], 1)
                gaps[word] = sum(_gap(own, guesses) for own, guesses in scores)
            doubted = sorted((word for word in doubted if gaps[word] > _SUSPECT_GAP), key=gaps.__getitem__)
            if not doubted:
                break
            worst = doubted.pop()
            segment, start, end = worst[0].segment, worst[0].start, worst[-1].end
            text = texts[segment][start:end]
            corrections = self._corrections(text, spelling[worst], vectors[worst])
            spelling[worst] = [index for index, _ in corrections[:1]] or spelling[worst]
            score = math.prod(scored[token]["score"] for token in worst)
            guesses = self._head.guesses(corrections)
            suspects.append(
                Suspect(text=text, segment=segment, start=start, end=end, score=score, suggestions=guesses)
            )
        return suspects

    def _is_legible(self, word: _Word) -> bool:
        """Whether a word is neither white space nor unknown to the vocabulary."""
        return word[0].start < word[-1].end and all(token.id != self._tokenizer.unk_id for token in word)

    def _mask_word(self, texts: Sequence[str], spelling: dict[_Word, list[int]], masked: _Word) -> list[Window]:
        """Returns windows that mask each token of a word and then all of it, in the text as it is now spelled."""
        segments: list[list[int]] = [[] for _ in texts]
        for word, ids in spelling.items():
            if word is masked:
                offset = len(segments[word[0].segment])
            segments[word[0].segment] += ids
        for given, ids in zip(texts, segments, strict=True):
            # A model expects punctuation at the end, and would take the last word for a mistake in its place.
            if given.rstrip()[-1:].isalnum():
                ids.append(self._tokenizer.mask_id)
        text = JoinedText(self._tokenizer.template, segments)
        first = text.starts[masked[0].segment] + offset
        after = first + len(masked)
        return self._masked_windows(text, [*((index, index + 1) for index in range(first, after)), (first, after)])

    def _corrections(self, text: str, ids: list[int], vector: Tensor) -> Candidates:
        """Returns the best tokens for a word's place, by their probability and their similarity in spelling."""
        (candidates,) = to_candidates(self._head.top_k(self._head.log_probabilities(vector), _CORRECTIONS))
        spelling = self._tokenizer.spelling
        # A correction follows a space if the word does, and is otherwise attached to the word before.
        others = [
            (index, value)
            for index, value in candidates
            if [index] != ids and spelling.follows_space(index) == spelling.follows_space(ids[0])
        ]

        def fit(candidate: tuple[int, float]) -> float:
            similarity = SequenceMatcher(None, spelling.shown(candidate[0]).lower(), text[:100].lower()).ratio()
            return candidate[1] + _SPELLING_WEIGHT * similarity

        return nlargest(GUESSES, others, fit)


def _gap(log_probability: float, guesses: list[Guess]) -> float:
    """Returns how much likelier the best guess is than the token, in nats.

    A rare name is unlikely too. A typo is unlikely where the model is sure of something else.
    """
    return max([0.0, *(math.log(best["score"]) - log_probability for best in guesses[:1] if best["score"])])
