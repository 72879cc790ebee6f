"""The tasks that a pre-trained model does with no fine-tuning: `fill`, `next` and `likelihood`."""

import math
import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from heapq import nlargest
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bertsmith.checkpoint.folder import MASKED_WORD, NEXT_SENTENCE, TrainedBert
from bertsmith.errors import InputError
from bertsmith.indexing import Ints
from bertsmith.nn.batch import PackedBatch
from bertsmith.nn.bert import IS_NEXT
from bertsmith.notes import Counts, Event
from bertsmith.results import Guess, Phrase, PhraseGuess, Prediction, ScoredToken, Suspect
from bertsmith.runtime.hardware import to_device
from bertsmith.tasks.predictor import WINDOWED, JoinedText, Predictor, Steps, Window, mask_pattern
from bertsmith.tasks.task import Floats, pair_needed
from bertsmith.text.template import overlapping, truncate_pair
from bertsmith.text.tokenizer import CountingTokenizer, Tokenizer

_GUESSES = 5
_ROWS_AT_ONCE = 64  # each has a logit for every token of the vocabulary
# Each mask of a phrase costs a pass for every beam.
_BEAMS, _MAX_PHRASE_MASKS, _MAX_PHRASES = 8, 8, 16
_CJK = "[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]"
_SPACE_BESIDE_CJK = re.compile(f"(?<={_CJK}) | (?={_CJK})")

# For `likelihood`, each token costs a pass, so its window stays as short as BERT's where a model allows more.
_MAX_TOKENS, _MAX_WINDOW = 10_000, 512
# A word is suspect if the best guesses in its place are ten thousand times as likely.
_SUSPECT_GAP, _MAX_SUSPECTS = math.log(10_000), 5
# Corrections are picked from this many guesses, and a similar spelling counts for up to this many nats.
_CORRECTIONS, _SPELLING_WEIGHT = 200, 15

_NO_MASK = Event("no_mask", "{counted} had no [MASK] to fill.")
_TOO_MANY_MASKS = Event(
    "too_many_masks",
    f"{{counted}} had over {_MAX_PHRASE_MASKS} masks in a row or over {_MAX_PHRASES} such phrases. "
    "Those masks are only filled one by one.",
)
_PAIR_CUT = Event(
    "pair_cut", "{counted} {were} longer than the model's {detail} tokens, and cut to where the two texts meet."
)

Candidates = list[tuple[int, float]]  # the likeliest ids for one position, best first, with their log probabilities


class MaskedWordHead:
    """Turns the encoder's vectors at masked positions into guesses."""

    def __init__(self, model: TrainedBert) -> None:
        model.require(MASKED_WORD)
        self._network = model.network
        self._tokenizer = model.tokenizer
        self._device = model.network.bert.embeddings.tokens.device
        self._readable_ids = to_device(model.tokenizer.spelling.readable_ids, self._device, torch.long)

    @torch.no_grad()
    def log_probabilities(self, vectors: Tensor) -> Tensor:
        """[R, H] to [R, V], in fp32 on the model's device."""
        with torch.autocast(self._device.type, enabled=False):
            return self._network.word_logits(vectors.to(self._device).float(), len(self._tokenizer)).log_softmax(-1)

    def top_k(self, log_probabilities: Tensor, count: int) -> Tensor:
        """[R, V] to [R, count, 2]: the likeliest ids that can be shown as text, and their log probabilities."""
        best = log_probabilities.index_select(1, self._readable_ids).topk(min(count, len(self._readable_ids)))
        ids = self._readable_ids[best.indices].float()  # an id is exact in fp32
        return torch.stack([ids, best.values], dim=-1)

    def score(
        self, vectors: Tensor, true_ids: Sequence[int], count: int = _GUESSES
    ) -> Iterator[tuple[float, list[Guess]]]:
        """Yields each row's log probability of its true token, and its best guesses."""
        for start in range(0, len(vectors), _ROWS_AT_ONCE):
            scores = self.log_probabilities(vectors[start : start + _ROWS_AT_ONCE])
            ids = to_device(true_ids[start : start + _ROWS_AT_ONCE], self._device, torch.int64)
            true_scores = scores.gather(1, ids[:, None])[:, 0].tolist()
            guesses = map(self.guesses, _to_candidates(self.top_k(scores, count)))
            yield from zip(true_scores, guesses, strict=True)

    def guesses(self, candidates: Candidates) -> list[Guess]:
        shown = self._tokenizer.spelling.shown
        return [{"token": shown(index), "score": math.exp(value)} for index, value in candidates]

    def mask(self, window: Window, first: int, after: int) -> Window:
        """Returns the window with one mask in place of these rows, and only the mask's output wanted."""
        ids = np.concatenate([window.ids[:first], [self._tokenizer.mask_id], window.ids[after:]]).astype(np.int32)
        removed = after - first - 1 if first < window.first_length else 0
        return Window(ids, window.first_length - removed, (first,))


def _to_candidates(top_k: Tensor) -> list[Candidates]:
    return [[(int(index), value) for index, value in row] for row in top_k.tolist()]


def ids_with_masks(text: str, tokenizer: Tokenizer, counting: CountingTokenizer) -> list[int]:
    """Tokenizes a text, with the mask's id for each mask that is typed in it."""
    parts = mask_pattern(tokenizer).split(text)
    strips_before, strips_after = tokenizer.vocabulary.mask_strips
    if strips_before:
        parts[:-1] = [part.rstrip() for part in parts[:-1]]
    if strips_after:
        parts[1:] = [part.lstrip() for part in parts[1:]]
    first, *others = counting.pieces(parts)
    return [*first, *(index for ids in others for index in (tokenizer.mask_id, *ids))]


class Fill(Predictor):
    """Guesses the token behind each mask, and the phrase behind several masks in a row."""

    keys = ("masks", "phrases")
    reads_ahead = False
    needs_both_texts = False

    def __init__(self, model: TrainedBert) -> None:
        self._model = model
        self._tokenizer = model.tokenizer
        self._head = MaskedWordHead(model)

    def forward(self, batch: PackedBatch, rows: Ints | None) -> Tensor:
        parts = self._model.network.bert.encode(batch, rows).split(_ROWS_AT_ONCE)
        return torch.cat([self._head.top_k(self._head.log_probabilities(vectors), _BEAMS) for vectors in parts])

    def texts_to_check(self, texts: Sequence[str]) -> Sequence[str]:
        """The text around the masks. Masks alone are fine: they ask what the model expects of any text."""
        mask = mask_pattern(self._tokenizer)
        return [rest for text in texts if (rest := mask.sub(" ", text)).strip() or rest == text]

    def encode(self, texts: Sequence[str], tokenizer: CountingTokenizer, counts: Counts) -> list[Window]:
        segments = [ids_with_masks(text, self._tokenizer, tokenizer) for text in texts]
        text = JoinedText(self._tokenizer.template, segments)
        masks = {index for index, token in enumerate(text.ids) if token == self._tokenizer.mask_id}
        windows = [window for window, _ in text.windows_for(masks, self._model.positions, counts)]
        sizes = [len(rows) for _, _, rows in self._phrases(windows)]
        counts[_NO_MASK] += bool(text.ids) and not windows
        counts[_TOO_MANY_MASKS] += len(sizes) > _MAX_PHRASES or max(sizes, default=0) > _MAX_PHRASE_MASKS
        return windows

    def _phrases(self, windows: list[Window]) -> Iterator[tuple[int, Window, range]]:
        """Yields each run of masks: the number of its first mask, that mask's window, and the run's rows there."""
        mask_id = self._tokenizer.mask_id
        masks = [(window, row) for window in windows for row in window.rows]
        for number, (window, row) in enumerate(masks):
            if window.ids[row - 1] != mask_id and window.ids[row + 1] == mask_id:
                after = next(n for n in range(row, len(window.ids)) if window.ids[n] != mask_id)
                yield number, window, range(row, after)

    def reduce(self, outputs: Tensor) -> list[Candidates]:
        return _to_candidates(outputs)

    def decode_in_steps(
        self, texts: Sequence[str], windows: list[Window], outputs: list[list[Candidates]]
    ) -> Steps[Prediction]:
        by_mask, guesses = [], []
        for of_window in outputs:
            by_mask += of_window
            guesses += [self._head.guesses(candidates[:_GUESSES]) for candidates in of_window]
            yield []
        short_enough = (phrase for phrase in self._phrases(windows) if len(phrase[2]) <= _MAX_PHRASE_MASKS)
        phrases: list[Phrase] = []
        for first, window, rows in islice(short_enough, _MAX_PHRASES):
            best = yield from self._beam_search(window, rows, by_mask[first])
            phrases.append({"masks": list(range(first, first + len(rows))), "guesses": best})
        return {"masks": guesses, "phrases": phrases}

    def _beam_search(self, window: Window, rows: range, firsts: Candidates) -> Steps[list[PhraseGuess]]:
        """Fills masks from the left: each is guessed with the guesses before it written in."""
        beams = [(value, [index]) for index, value in firsts]
        for row in rows[1:]:
            filled = [[*window.ids[: rows.start], *ids, *window.ids[row:]] for _, ids in beams]
            outputs = yield from self.run([Window(ids, window.first_length, (row,)) for ids in filled])
            longer = (
                (so_far + value, [*ids, index])
                for (so_far, ids), (candidates,) in zip(beams, outputs, strict=True)
                for index, value in candidates
            )
            beams = nlargest(_BEAMS, longer)
        shown = self._tokenizer.spelling.shown_sequence
        return [
            {"text": self._text(ids), "tokens": shown(ids), "score": math.exp(value)}
            for value, ids in beams[:_GUESSES]
        ]

    def _text(self, ids: Sequence[int]) -> str:
        if self._tokenizer.spelling.holds_spaces:
            return self._tokenizer.spelling.text(ids).strip()
        return _SPACE_BESIDE_CJK.sub("", self._tokenizer.decode(ids))


class NextSentence(Predictor):
    """Predicts whether the second text of a pair follows the first."""

    keys = ("label", "score", "scores")

    def __init__(self, model: TrainedBert) -> None:
        model.require(NEXT_SENTENCE)
        self._model = model

    def forward(self, batch: PackedBatch, rows: Ints | None) -> Tensor:
        vectors = self._model.network.bert.encode(batch, rows).float()
        with torch.autocast(vectors.device.type, enabled=False):
            return self._model.network.next_logits(vectors).softmax(-1)

    def encode(self, texts: Sequence[str], tokenizer: CountingTokenizer, counts: Counts) -> list[Window]:
        if len(texts) == 1:
            raise pair_needed("The task next")
        template = self._model.tokenizer.template
        first, second = tokenizer.pieces(texts)
        before, after = truncate_pair(len(first), len(second), template.room(self._model.positions, 2))
        if before + after < len(first) + len(second):
            counts[_PAIR_CUT.about(self._model.positions)] += 1
        return [Window.of(template, [first[len(first) - before :], second[:after]], rows=[0])]

    def decode(self, texts: Sequence[str], windows: list[Window], outputs: list[Floats]) -> Prediction:
        follows = float(outputs[0][0, IS_NEXT])
        scores = {"next": follows, "random": 1 - follows}
        label = max(scores, key=scores.__getitem__)
        return {"label": label, "score": scores[label], "scores": scores}


class _Token(NamedTuple):
    id: int
    segment: int
    word: int
    start: int
    end: int
    position: int  # in its segment. It tells apart two equal bytes of one character


_Word = tuple[_Token, ...]


class Likelihood(Predictor):
    """Scores each token with that token masked, and finds the words that may be typos.

    The tokens' log probabilities sum to the pseudo-log-likelihood (Salazar et al., 2020).
    """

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
            first, after = text.row(span, start), text.row(span, min(end, span.end))
            windows.append(self._head.mask(unmasked[span], first, after))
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
        scores = self._head.score(torch.cat(outputs), ids)
        for token, name, (log_probability, guesses) in zip(tokens, names, scores, strict=True):
            scored[token] = {
                "token": name,
                "text": texts[token.segment][token.start : token.end],
                "segment": token.segment,
                "start": token.start,
                "end": token.end,
                "score": math.exp(log_probability),
                "log_likelihood": log_probability,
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
            if self._is_known(word)
        }
        least_likely = nlargest(2 * _MAX_SUSPECTS, gaps, gaps.__getitem__)
        unlikely = [word for word in least_likely if gaps[word] > _SUSPECT_GAP]
        suspects: list[Suspect] = []
        while unlikely and len(suspects) < _MAX_SUSPECTS:
            windows = [window for word in unlikely for window in self._mask_word(texts, spelling, word)]
            outputs = iter((yield from self.run(windows)))
            vectors = {}
            for word in unlikely:
                *of_tokens, vectors[word] = islice(outputs, len(word) + 1)
                scores = self._head.score(torch.cat(of_tokens), spelling[word], 1)
                gaps[word] = sum(_gap(score, guesses) for score, guesses in scores)
            unlikely = sorted((word for word in unlikely if gaps[word] > _SUSPECT_GAP), key=gaps.__getitem__)
            if not unlikely:
                break
            worst = unlikely.pop()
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

    def _is_known(self, word: _Word) -> bool:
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
        (candidates,) = _to_candidates(self._head.top_k(self._head.log_probabilities(vector), _CORRECTIONS))
        spelling = self._tokenizer.spelling
        # A correction follows a space if the word does, and is otherwise attached to the word before.
        others = [
            (index, value)
            for index, value in candidates
            if [index] != ids and spelling.follows_space(index) == spelling.follows_space(ids[0])
        ]

        def rank_score(candidate: tuple[int, float]) -> float:
            similarity = SequenceMatcher(None, spelling.shown(candidate[0]).lower(), text[:100].lower()).ratio()
            return candidate[1] + _SPELLING_WEIGHT * similarity

        return nlargest(_GUESSES, others, rank_score)


def _gap(log_probability: float, guesses: list[Guess]) -> float:
    """Returns how much likelier the best guess is than the token, in nats.

    A rare name is unlikely too. A typo is unlikely where the model is sure of something else.
    """
    return max([0.0, *(math.log(best["score"]) - log_probability for best in guesses[:1] if best["score"])])
