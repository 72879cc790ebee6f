"""`explain`: the prediction for one input, its tokens, how pre-training would mask it, and its attention."""

import math
from base64 import b64encode
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bertsmith.checkpoint.folder import MASKED_WORD, NEXT_SENTENCE
from bertsmith.errors import InputError
from bertsmith.explain.influence import word_influences
from bertsmith.files.paths import OutputFile
from bertsmith.inference.engine import Job
from bertsmith.inference.loaded import LoadedModel
from bertsmith.inputs import segments_of
from bertsmith.nn.attention import PlainAttention
from bertsmith.nn.batch import PackedBatch, pack
from bertsmith.nn.bert import Bert
from bertsmith.nn.layout import Layout
from bertsmith.notes import Counts, warn, warn_counts
from bertsmith.options import AnyPath, Input
from bertsmith.pretraining.masking import NO_LABEL, Masker
from bertsmith.report.page import Page, describe_network, render
from bertsmith.results import Guess
from bertsmith.tasks.fill import MaskedWordHead, ids_with_masks
from bertsmith.tasks.predictor import Window, mask_pattern
from bertsmith.tasks.task import Task, is_sentence_encoder
from bertsmith.text.template import truncate_lengths
from bertsmith.text.tokenizer import UNREADABLE, CountingTokenizer, Tokenizer, why_unreadable

_MAX_TOKENS = 5000
_SHOWN_TOKENS = 128  # the page holds every head's weight for every pair of these
_PAPER_MASK_RATE, _DRAWS, _SHOWN_DRAWS = 0.15, 400, 20

Content = dict[str, Any]  # variables of the template
Draw = dict[int, tuple[str, str]]  # by position: "masked", "replaced" or "kept", and the token that the model sees


def explain(
    model: LoadedModel,
    text: Input,
    pair: str | None = None,
    choices: Sequence[str] | None = None,
    output: AnyPath | None = None,
) -> Page:
    """Returns the page, and saves it in `output` if that is given."""
    others = {name: value for name, value in (("pair", pair), ("choices", choices)) if value is not None}
    texts = segments_of({**(text if isinstance(text, Mapping) else {"text": text}), **others})
    file = None if output is None else OutputFile.checked(output, (".html", ".htm"))
    tokenizer = model.tokenizer
    size = sum(map(len, tokenizer.pieces(texts)))
    if not 0 < size <= _MAX_TOKENS:
        raise InputError(
            f"explain takes a text of 1 to {_MAX_TOKENS:,} tokens, and this one has {size:,}. "
            "A sentence or two reads best."
        )

    # A sentence encoder predicts nothing for a single text.
    has_prediction = model.head and not (is_sentence_encoder(model.bert) and len(texts) == 1)
    content, segments, warnings = (_with_head if has_prediction else _without_head)(model, texts)

    room = tokenizer.template.room(min(_SHOWN_TOKENS, model.bert.positions), len(segments))
    lengths = truncate_lengths(list(map(len, segments)), room)
    if sum(lengths) < sum(map(len, segments)):
        warnings.append(f"The tokens and attention cover {sum(lengths)} of the input's {size:,} tokens, run alone.")
    for warning in warnings:
        warn(warning)
    excerpts = [_excerpt(ids, length, tokenizer.mask_id) for ids, length in zip(segments, lengths, strict=True)]
    window = Window.of(tokenizer.template, excerpts)
    is_readable = UNREADABLE not in warnings
    content |= _tokens_and_attention(model, window) | {
        "name": model.bert.name,
        "shape": describe_network(model.bert.network.config),
        "texts": texts,
        "warnings": warnings,
        "is_readable": is_readable,
        "guessed": _guess_each_token(model, window) if is_readable and MASKED_WORD in model.bert.heads else None,
    }
    page = render("explain.html", content)
    if file:
        with file.writing() as draft:
            draft.write(page.encode(errors="replace"))
    return page


def _predict(model: LoadedModel, texts: Sequence[str], task: str | None) -> Job:
    """Returns the finished job, whose windows and outputs the page needs too."""
    tokenizer = CountingTokenizer(model.tokenizer)
    counts = Counts()
    job = Job.encode(model.chooser(task)(texts), texts, tokenizer, counts)
    if job.skip_reason:
        raise InputError(f"{model.bert.name} has no prediction to explain. {job.skip_reason}")
    if task is None:  # `_without_head` has warned of unknown tokens
        tokenizer.warn()
    warn_counts(counts, "input")
    return next(model.engine.complete(iter([job])))


def _with_head(model: LoadedModel, texts: Sequence[str]) -> tuple[Content, list[list[int]], list[str]]:
    """Returns the content on a fine-tuned model's prediction, the token ids to show, and warnings."""
    job = _predict(model, texts, None)
    if not job.windows:
        raise InputError("The text has no word for the model to read.")
    task, prediction = job.predictor, job.prediction
    choice = None
    if isinstance(task, Task):
        content = word_influences(model.engine, job, len(texts))
        content |= {"task": task.settings.task, "answer": task.describe(task.to_label(prediction), texts)}
        choice = prediction.get("choice")
    else:  # a sentence encoder picks among choices
        content = word_influences(model.engine, job, 1)
        content |= {"answer": prediction["label"], "choices": zip(texts[1:], prediction["scores"], strict=True)}
    window = next(window for window in job.windows if window.part == (choice or 0))
    segments = model.tokenizer.template.unwrap(list(window.ids), window.first_length)
    which = "the first" if choice is None else "the one with the predicted choice"
    warning = (
        f"The model reads this input in {len(job.windows):,} passes. The tokens and attention are those of {which}."
    )
    return content, segments, [warning] if len(job.windows) > 1 else []


def _without_head(model: LoadedModel, texts: Sequence[str]) -> tuple[Content, list[list[int]], list[str]]:
    """As `_with_head`, for a pre-trained model. It fills any masks, or else says whether a pair follows on."""
    if len(texts) > 2:
        raise InputError(
            f"Choices are for the task choice or a sentence encoder, and {model.bert.name} is neither."
        )
    tokenizer = model.tokenizer
    counting = CountingTokenizer(tokenizer)
    segments = [ids_with_masks(text, tokenizer, counting) for text in texts]
    counting.warn()
    content = {}
    has_mask = tokenizer.mask_id in chain(*segments)
    if has_mask and MASKED_WORD in model.bert.heads:
        content["masks"] = _predict(model, texts, "fill").prediction["masks"]
    if not has_mask and len(texts) == 2 and NEXT_SENTENCE in model.bert.heads:
        content["follows"] = _predict(model, texts, "next").prediction["scores"]["next"]
    # With no prediction to refuse, the tokens show a user why a text is unreadable.
    reasons = [why_unreadable(tokenizer, mask_pattern(tokenizer).sub(" ", text)) for text in texts]
    return content, segments, [UNREADABLE] if UNREADABLE in reasons else []


def _excerpt(ids: list[int], length: int, mask_id: int) -> list[int]:
    """Returns the first tokens, or those around the first mask."""
    middle = ids.index(mask_id) if mask_id in ids else 0
    start = max(0, min(middle - length // 2, len(ids) - length))
    return ids[start : start + length]


def _tokens_and_attention(model: LoadedModel, window: Window) -> Content:
    tokenizer = model.tokenizer
    batch = pack([window.ids], [window.first_length])
    ids = batch.ids.tolist()
    tokens = tokenizer.spelling.shown_sequence(ids)
    meanings = dict.fromkeys(tokenizer.template.ids, "ends a text")
    meanings |= dict.fromkeys(tokenizer.template.opening, "opens every input, and a classifier may read its vector")
    if tokenizer.unk_id is not None:
        meanings[tokenizer.unk_id] = "stands for a word or character that the vocabulary lacks"
    meanings[tokenizer.mask_id] = "hides a token for the model to guess"
    attention = attention_maps(model.stored.network.bert, batch).numpy()
    # A byte for each weight. The square root spends its steps on the small weights, which are most.
    packed = b64encode((np.sqrt(attention) * 255).round().astype(np.uint8).tobytes()).decode()
    return {
        "tokens": tokens,
        "ids": ids,
        "segments": batch.segments.tolist(),
        "holds_spaces": tokenizer.spelling.holds_spaces,
        "specials": {tokenizer.spelling.shown(index): meanings[index] for index in ids if index in meanings},
        "mask_rate": _PAPER_MASK_RATE,
        "data": {  # for the page's script
            "tokens": tokens,
            "examples": _masking_examples(tokenizer, batch, tokens),
            "layers": attention.shape[0],
            "heads": attention.shape[1],
            "attention": packed,
        },
    }


def _masking_examples(tokenizer: Tokenizer, batch: PackedBatch, tokens: list[str]) -> list[Draw]:
    """Returns draws of pre-training's own masker. The first is picked to show masked, replaced and kept tokens."""
    masker = Masker(tokenizer, _PAPER_MASK_RATE)
    generator = np.random.default_rng(0)
    draws: list[Draw] = [{} for _ in range(_DRAWS)]
    for draw in draws:
        masked = masker(batch, np.array([NO_LABEL]), generator)
        for row, truth in zip(masked.rows.tolist(), masked.targets.tolist(), strict=True):
            seen = int(masked.packed.ids[row])
            if seen == truth:
                draw[row] = ("kept", tokens[row])
            else:
                draw[row] = ("masked" if seen == tokenizer.mask_id else "replaced", tokenizer.spelling.shown(seen))

    def variety(draw: Draw) -> tuple[int, bool]:
        kinds = {kind for kind, _ in draw.values()}
        return len(kinds), "masked" in kinds

    return [max(draws, key=variety), *draws[: _SHOWN_DRAWS - 1]]


def _guess_each_token(model: LoadedModel, window: Window) -> list[tuple[int, float | None, list[Guess]]]:
    """Returns each token's position, its probability when masked (None for a typed mask), and the best guesses."""
    tokenizer = model.tokenizer
    head = MaskedWordHead(model.bert)
    rows = [row for row, index in enumerate(window.ids) if index not in tokenizer.template.ids]
    vectors = model.engine.run([head.mask(window, row, row + 1) for row in rows], model.bert.network.bert.encode)
    scores = head.score(torch.cat(vectors), [window.ids[row] for row in rows])
    return [
        (row, None if window.ids[row] == tokenizer.mask_id else math.exp(own), guesses)
        for row, (own, guesses) in zip(rows, scores, strict=True)
    ]


@dataclass
class _RecordingAttention(PlainAttention):
    """The fast kernels never hold the attention weights, so the plain formula is run."""

    recorded: list[Tensor] = field(default_factory=list)

    def weights(self, query: Tensor, key: Tensor, window: int | None, bias: Tensor | None) -> Tensor:
        weights = super().weights(query, key, window, bias)
        self.recorded.append(weights)
        return weights


@torch.no_grad()
def attention_maps(bert: Bert, text: PackedBatch) -> Tensor:
    """Returns the weights [layers, heads, T, T] for a batch of one text. Each query's row sums to 1."""
    ids, segments, positions = map(torch.from_numpy, (text.ids, text.segments, text.positions))
    attention = _RecordingAttention(torch.from_numpy(text.text_of_row), positions, bert.config.num_attention_heads)
    deque(bert.eval().layers(Layout(ids, segments, positions, attention)), maxlen=0)
    return torch.stack(attention.recorded)
