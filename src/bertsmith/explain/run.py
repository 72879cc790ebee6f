"""Following one input through a model."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bertsmith.checkpoint.folder import MASKED_WORD, NEXT_SENTENCE, TrainedBert
from bertsmith.errors import InputError
from bertsmith.explain.influence import influences
from bertsmith.explain.page import Draw, Guessed, explanation_page
from bertsmith.inference.engine import Engine
from bertsmith.nn.attention import PlainAttention
from bertsmith.nn.batch import PackedBatch, pack
from bertsmith.nn.bert import Bert
from bertsmith.nn.layout import Layout
from bertsmith.notes import warn
from bertsmith.pretraining.masking import NO_LABEL, Masker
from bertsmith.report.content import shape_in_words
from bertsmith.report.page import Page
from bertsmith.task_table import HeadKind, gives_embeddings
from bertsmith.tasks.fill import Fill, Guesser, mask_pattern, pieces_with_masks
from bertsmith.tasks.next_sentence import NextSentence
from bertsmith.tasks.protocol import Predictor, Window
from bertsmith.tasks.similarity import NearestChoice
from bertsmith.tasks.task import Claim, log_odds, task_of
from bertsmith.tasks.text_options import PLAIN
from bertsmith.text.readability import UNREADABLE, CountingTokenizer, why_unreadable
from bertsmith.text.template import trim_sides
from bertsmith.text.tokenizer import Tokenizer


# Where each head looks. The fast kernels never hold these weights, so the plain formula is run.
@dataclass
class _RecordingAttention(PlainAttention):
    recorded: list[Tensor] = field(default_factory=list)

    def weights(self, query: Tensor, key: Tensor, window: int | None, bias: Tensor | None) -> Tensor:
        weights = super().weights(query, key, window, bias)
        self.recorded.append(weights)
        return weights


@torch.no_grad()
def attention_maps(bert: Bert, text: PackedBatch) -> Tensor:
    """[layers, A, T, T] for a batch of one text. A row is a token that looks, and sums to 1."""
    ids, segments, positions = map(torch.from_numpy, (text.ids, text.segments, text.positions))
    attention = _RecordingAttention(torch.from_numpy(text.owners), positions, bert.config.num_attention_heads)
    deque(bert.eval().layers(Layout(ids, segments, positions, attention)), maxlen=0)
    return torch.stack(attention.recorded)


MOST_TOKENS = 5000
# A page holds every head's weight for every pair of the tokens that it shows.
_SHOWN_TOKENS = 128
_PAPER_MASK_RATE, _DRAWS, _SHOWN_DRAWS = 0.15, 400, 20


def explain(engine: Engine, plain: Bert, sides: Sequence[str]) -> Page:
    """`plain` is the encoder of the engine's model as it is stored, and not as it is laid out for speed."""
    model, tokenizer = engine.model, engine.model.tokenizer
    size = sum(map(len, tokenizer.pieces(sides)))
    if not 0 < size <= MOST_TOKENS:
        raise InputError(
            f"explain takes a text of 1 to {MOST_TOKENS:,} tokens, and this one has {size:,}. "
            "A sentence or two reads best."
        )
    content: dict[str, Any] = {"name": model.name, "shape": shape_in_words(model), "sides": sides}
    head = model.own_head
    quiet_engine = replace(engine, noun=None)
    is_encoder = head is not None and gives_embeddings(head.settings.task)
    if is_encoder and len(sides) > 2:
        chooser = NearestChoice(model, PLAIN)
        answer = _answer(engine, sides, chooser)
        content |= influences(chooser, quiet_engine, sides, [_claim_of_choice(answer)], weighed_sides=1)
        content |= {"answer": answer["label"], "choices": zip(sides[1:], answer["scores"], strict=True)}
        pieces, remarks = _read_by(chooser, tokenizer, sides)
    elif head and not (is_encoder and len(sides) == 1):  # one text has a vector, and no answer
        task = task_of(model)
        answer = _answer(engine, sides, task)
        content |= influences(task, quiet_engine, sides, task.claims(sides, answer), len(sides))
        content["answer_has_spans"] = head.settings.spec.head is HeadKind.PER_TOKEN
        content |= {"task": head.settings.task, "answer": task.in_words(task.as_label(answer), sides)}
        pieces, remarks = _read_by(task, tokenizer, sides, answer.get("choice"))
    else:
        pieces = _read_to_fill(model, sides)
        # With no answer to refuse, the pieces show a user why a text is unreadable.
        reasons = [why_unreadable(tokenizer, mask_pattern(tokenizer).sub(" ", side)) for side in sides]
        remarks = [UNREADABLE] if UNREADABLE in reasons else []
        has_mask = tokenizer.mask_id in chain(*pieces)
        if has_mask and MASKED_WORD in model.heads:
            content["masks"] = _answer(quiet_engine, sides, Fill(model, engine.hardware))["masks"]
        if not has_mask and len(sides) == 2 and NEXT_SENTENCE in model.heads:
            content["follows"] = _answer(engine, sides, NextSentence(model))["scores"]["next"]
    length = min(_SHOWN_TOKENS, model.positions)
    lengths = trim_sides([len(side) for side in pieces], tokenizer.template.room(length, len(pieces)))
    excerpts = [_excerpt(side, kept, tokenizer.mask_id) for side, kept in zip(pieces, lengths, strict=True)]
    window = Window.of(tokenizer.template, excerpts)
    shown = sum(lengths)
    if shown < sum(map(len, pieces)):
        remarks.append(f"The pieces and attention cover {shown} of the input's {size:,} tokens, run by themselves.")
    for remark in remarks:
        warn(remark)
    batch = pack([window.ids], [window.first_length])
    content |= {
        "remarks": remarks,
        "tokens": tokenizer.spelling.shown_in_turn(batch.ids.tolist()),
        "holds_spaces": tokenizer.spelling.holds_spaces,
        "specials": _special_tokens(tokenizer, batch.ids.tolist()),
        "ids": batch.ids.tolist(),
        "segments": batch.segments.tolist(),
        "examples": _training_examples(tokenizer, batch),
        "mask_rate": _PAPER_MASK_RATE,
        "is_unreadable": UNREADABLE in remarks,
        "guessed": _guesses(engine, window) if MASKED_WORD in model.heads and UNREADABLE not in remarks else None,
    }
    return explanation_page(content, attention_maps(plain, batch).numpy())


def _answer(engine: Engine, sides: Sequence[str], predictor: Predictor) -> dict[str, Any]:
    (answer,) = engine.ask([sides], predictor)
    if "reason" in answer:
        raise InputError(f"{engine.model.name} has no answer to explain. {answer['reason']}")
    return answer


def _claim_of_choice(answer: dict[str, Any]) -> Claim:
    name = f"{answer['label']} ({answer['score']:.1%})"
    return Claim.whole(name, lambda other: log_odds(other["scores"][answer["choice"]]))


def _excerpt(ids: list[int], length: int, mask_id: int) -> list[int]:
    """The first tokens, or those around the first mask."""
    middle = ids.index(mask_id) if mask_id in ids else 0
    start = max(0, min(middle - length // 2, len(ids) - length))
    return ids[start : start + length]


def _special_tokens(tokenizer: Tokenizer, ids: list[int]) -> dict[str, str]:
    """What each of those among `ids` is for."""
    meanings = dict.fromkeys(tokenizer.template.ids, "ends a text")
    meanings |= dict.fromkeys(tokenizer.template.opening, "opens every input, and a classifier may read its vector")
    if tokenizer.unk_id is not None:
        meanings[tokenizer.unk_id] = "stands for a word or character that the vocabulary lacks"
    meanings[tokenizer.mask_id] = "hides a token for the model to guess"
    return {tokenizer.spelling.shown(index): meanings[index] for index in dict.fromkeys(ids) if index in meanings}


def _read_to_fill(model: TrainedBert, sides: Sequence[str]) -> list[list[int]]:
    if len(sides) > 2:
        raise InputError(f"Choices are for the task choice or a sentence encoder, and {model.name} is neither.")
    tokenizer = CountingTokenizer(model.tokenizer)
    pieces = [pieces_with_masks(side, model.tokenizer, tokenizer) for side in sides]
    tokenizer.say()
    return pieces


def _read_by(
    predictor: Predictor, tokenizer: Tokenizer, sides: Sequence[str], ending: int | None = None
) -> tuple[list[list[int]], list[str]]:
    """The segments of the first window that is read, or of the first with the chosen ending."""
    windows = predictor.windows(sides, CountingTokenizer(tokenizer), Counter())
    if not windows:
        raise InputError("The text has no word for the model to read.")
    window = next(window for window in windows if window.part == (ending or 0))
    pieces = tokenizer.template.unwrap(list(window.ids), window.first_length)
    which = "the first" if ending is None else "the one with the chosen ending"
    remark = (
        f"The model reads this input in {len(windows):,} passes. The pieces and attention are those of {which}."
    )
    return pieces, [remark] if len(windows) > 1 else []


def _training_examples(tokenizer: Tokenizer, batch: PackedBatch) -> list[Draw]:
    """Draws of pre-training's own masker. The first is picked, to show as many of the three fates as it can."""
    masker = Masker(tokenizer, _PAPER_MASK_RATE)
    generator = np.random.default_rng(0)
    names = tokenizer.spelling.shown_in_turn(batch.ids.tolist())

    def draw() -> Draw:
        masked = masker(batch, np.array([NO_LABEL]), generator)
        shown = masked.packed.ids[masked.rows].tolist()
        fates = {}
        for row, index, truth in zip(masked.rows.tolist(), shown, masked.targets.tolist(), strict=True):
            if index == truth:
                fates[row] = ("kept", names[row])
            else:
                fates[row] = (
                    "masked" if index == tokenizer.mask_id else "replaced",
                    tokenizer.spelling.shown(index),
                )
        return fates

    def variety(example: Draw) -> tuple[int, bool]:
        fates = {fate for fate, _ in example.values()}
        return len(fates), "masked" in fates

    draws = [draw() for _ in range(_DRAWS)]
    return [max(draws, key=variety), *draws[: _SHOWN_DRAWS - 1]]


def _guesses(engine: Engine, window: Window) -> list[Guessed]:
    tokenizer, guesser = engine.model.tokenizer, Guesser(engine.model, engine.hardware)
    rows = [row for row, index in enumerate(window.ids) if index not in tokenizer.template.ids]
    vectors = guesser.vectors([guesser.hiding(window, row, row + 1) for row in rows])
    judged = guesser.judged(vectors, [window.ids[row] for row in rows])
    return [
        Guessed(row, None if window.ids[row] == tokenizer.mask_id else math.exp(own), guesses)
        for row, (own, guesses) in zip(rows, judged, strict=True)
    ]
