"""`Predictor`, which is all that the inference engine knows of a task, and the windows of tokens that it makes."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.sbert import Prompts
from bertsmith.errors import InputError
from bertsmith.indexing import Ints
from bertsmith.nn.batch import PackedBatch, pack
from bertsmith.notes import Counts, Event, option
from bertsmith.options import PromptOptions
from bertsmith.text.template import Span, Template, overlapping, truncate_lengths
from bertsmith.text.tokenizer import BLANK, UNREADABLE, CountingTokenizer, Tokenizer

WINDOWED = Event("windowed", "{counted} {were} longer than the window of {detail} tokens, and read in windows.")
TRUNCATED = Event("truncated", "{counted} {were} cut to the window of {detail} tokens.")

# A network: from a batch, and the rows that are wanted of it, to their outputs [R, C].
Forward = Callable[[PackedBatch, Ints | None], Tensor]


class Window(NamedTuple):
    """One sequence of tokens that fits the model. A long input has several."""

    ids: list[int] | NDArray[Any]
    first_length: int  # how many of the tokens are in the first segment
    rows: Sequence[int]  # the positions whose outputs the task wants
    part: int = 0  # the index of its text or choice, where an input's are encoded separately
    offsets: Sequence[tuple[int, int]] = ()  # the character offsets of its rows
    word_edges: NDArray[np.bool_] | None = None  # [R, 2]: whether a word starts at each row, and whether one ends

    @staticmethod
    def of(template: Template, segments: Sequence[Sequence[int]], rows: Sequence[int] = ()) -> "Window":
        """Puts the special tokens around the ids of one text or two."""
        return Window(template.wrap(segments), template.first_length(list(map(len, segments))), rows)

    def compact(self) -> "Window":
        """For keeping many windows to train on. A list of ids takes nine times the memory."""
        return self._replace(ids=np.array(self.ids, np.int32), offsets=())


def pack_windows(windows: Sequence[Window]) -> tuple[PackedBatch, Ints | None]:
    """Returns the arguments of a `Forward`. The rows are None if all are wanted."""
    batch = pack([window.ids for window in windows], [window.first_length for window in windows])
    row_counts = [len(window.rows) for window in windows]
    if sum(row_counts) == len(batch.ids):
        return batch, None
    rows = np.array([row for window in windows for row in window.rows], dtype=np.int64)
    return batch, batch.starts.repeat(row_counts) + rows


@dataclass(slots=True)
class Pass:
    """One window's pass through a network. The engine batches many, and fills in each one's `output`."""

    window: Window
    forward: Forward
    reduce: Callable[[Tensor], Any]
    output: Any = None

    def tokens(self) -> int:
        return len(self.window.ids)


Result = TypeVar("Result")
# Work that is done in steps. The generator yields passes, as a beam search does, is resumed once they have run, and
# returns its result. An empty list is only a pause in long work, in which a server can turn to other requests.
Steps = Generator[list[Pass], None, Result]


def run_steps(steps: Steps[Result], run_passes: Callable[[list[Pass]], None] | None = None) -> Result:
    """Runs all the steps, and returns their result. Steps that only pause need no `run_passes`."""
    try:
        while True:
            if passes := next(steps):
                assert run_passes is not None
                run_passes(passes)
    except StopIteration as end:
        return end.value


class Predictor(ABC):
    """Encodes an input's texts as windows, and decodes the network's outputs for those windows."""

    forward: Forward  # predictors with the same one share batches
    # A prediction's keys. `explain`, the server's page, `min_score`, `top_k` and the lexical baseline take `label`,
    # `labels`, `score`, `scores`, `choice`, `entities`, `answer`, `value` and `similarity` to mean what they do in
    # the built-in tasks. `reason` marks a null prediction. Any other key is shown and saved as it is.
    keys: ClassVar[tuple[str, ...]] = ()
    reads_ahead: ClassVar[bool] = True  # whether `encode` needs only token ids, which are made in bulk beforehand
    needs_both_texts = True  # whether a pair with one blank text is skipped

    @abstractmethod
    def encode(self, texts: Sequence[str], tokenizer: CountingTokenizer, counts: Counts) -> list[Window]:
        """`texts` is one text, a pair, or a prompt and its choices. Warnings are counted in `counts`."""

    def reduce(self, outputs: Tensor) -> Any:
        """Returns what `decode` needs of one window's outputs [R, C], which are on the CPU."""
        return outputs.numpy()

    def decode(self, texts: Sequence[str], windows: list[Window], outputs: list[Any]) -> Any:
        """Returns the prediction. `outputs` has each window's reduced outputs."""
        raise NotImplementedError

    def decode_in_steps(self, texts: Sequence[str], windows: list[Window], outputs: list[Any]) -> Steps[Any]:
        """What the engine calls. Override it in place of `decode` if decoding is slow, or runs the network."""
        yield from ()
        return self.decode(texts, windows, outputs)

    def passes(self, windows: Sequence[Window]) -> list[Pass]:
        return [Pass(window, self.forward, self.reduce) for window in windows]

    def run(self, windows: Sequence[Window]) -> Steps[list[Any]]:
        """Returns the reduced outputs of further windows, for `decode_in_steps`."""
        passes = self.passes(windows)
        yield passes
        return [each.output for each in passes]

    def texts_to_check(self, texts: Sequence[str]) -> Sequence[str]:
        """Returns the parts of an input that must be readable for it to get a prediction."""
        return texts

    def skip_reason(self, texts: Sequence[str], tokenizer: CountingTokenizer) -> str | None:
        """Returns `BLANK` or `UNREADABLE` for an input that gets a null prediction, and otherwise None."""
        reasons = [tokenizer.why_unreadable(text) for text in self.texts_to_check(texts)]
        if UNREADABLE in reasons:
            return UNREADABLE
        return BLANK if BLANK in reasons and (self.needs_both_texts or None not in reasons) else None

    def null_prediction(self, reason: str) -> Any:
        return dict.fromkeys(self.keys) | {"reason": reason}


def softmax(logits: NDArray[Any]) -> NDArray[np.float64]:
    powers = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
    return powers / powers.sum(-1, keepdims=True)


def softmax_of_distinct(logits: NDArray[Any], choices: Sequence[str]) -> NDArray[np.float64]:
    """A repeated choice gets its whole probability at its first place, and 0 at the others."""
    firsts = {choice: index for index, choice in reversed(list(enumerate(choices)))}
    is_first = [firsts[choice] == index for index, choice in enumerate(choices)]
    return softmax(np.where(is_first, logits, -np.inf))


def choice_scores(choices: Sequence[str], windows: Sequence[Window], logits: NDArray[Any]) -> NDArray[np.float64]:
    """From a logit for each window to a probability for each choice, which goes by the mean of its windows."""
    parts = [window.part for window in windows]
    means = np.bincount(parts, logits) / np.bincount(parts)
    return softmax_of_distinct(means, [choice.strip() for choice in choices])


def mask_pattern(tokenizer: Tokenizer) -> re.Pattern[str]:
    """`[MASK]` and the model's own mask token both stand for a mask."""
    return re.compile(rf"\[MASK\]|{re.escape(tokenizer.vocabulary.specials.mask)}", re.IGNORECASE)


class JoinedText:
    """A text, or a pair with its separator, as one run of tokens for windows to slide over."""

    def __init__(self, template: Template, segments: Sequence[Sequence[int]]) -> None:
        self._template = template
        self._lengths = list(map(len, segments))
        self.ids = template.join(segments)

    @property
    def starts(self) -> list[int]:
        """The index in `ids` at which each text starts."""
        return [start - len(self._template.opening) for start in self._template.starts(self._lengths)]

    def row(self, span: Span, index: int) -> int:
        """Returns the position of `ids[index]` in the window of this span."""
        return len(self._template.opening) + index - span.start

    def window(self, span: Span, rows: Sequence[int] = ()) -> Window:
        """A span that lacks the separator is encoded as a single text."""
        ids = self._template.wrap([self.ids[span.start : span.end]])
        separator = self._lengths[0]
        if len(self._lengths) > 1 and span.start <= separator < span.end:
            first_length = self._template.first_length([separator - span.start, span.end - self.starts[1]])
            return Window(ids, first_length, rows)
        return Window(ids, len(ids), rows)

    def windows_for(
        self, wanted: Collection[int], length: int, counts: Counts
    ) -> Iterator[tuple[Window, list[int]]]:
        """Yields overlapping windows, each with its own part of the `wanted` indices of `ids`."""
        spans = overlapping(len(self.ids), self._template.room(length))
        if wanted and len(spans) > 1:
            counts[WINDOWED.about(length)] += 1
        for span in spans:
            if indices := [index for index in span.owned if index in wanted]:
                shift = self.row(span, 0)
                yield self.window(span, [shift + index for index in indices]), indices


@dataclass(frozen=True, kw_only=True)
class TextOptions(PromptOptions):
    """The user's `PromptOptions`, validated, with those that only `predict` or the server has."""

    keep_end: bool | None = None  # by default, as the model's tokenizer says
    template: str | None = None  # that each choice is put in

    @staticmethod
    def of(options: PromptOptions) -> "TextOptions":
        given = {name: getattr(options, name, None) for name in ("prompt", "prompt_name", "template")}
        return TextOptions(truncate=options.truncate, **given)

    def __post_init__(self) -> None:
        for name, value in (("prompt", self.prompt), ("prompt_name", self.prompt_name)):
            if not isinstance(value, str | None):
                raise InputError(f"{option(name)} must be a string, not {repr(value)[:60]}.")
        if self.template is not None and not (isinstance(self.template, str) and "{}" in self.template):
            raise InputError(f'{option("template")} needs {{}} where a choice goes, as in "This is about {{}}."')
        if self.prompt is not None and self.prompt_name is not None:
            raise InputError(f"Give only one of {option('prompt')} and {option('prompt_name')}.")

    def refuse(self, task: str) -> None:
        """Raises if any of the user's options is set, for a task that takes none."""
        values = {"truncate": self.truncate or None, "prompt": self.prompt, "prompt_name": self.prompt_name}
        if given := [option(name) for name, value in values.items() if value is not None]:
            raise InputError(
                f"{' and '.join(given)} cannot apply to the task {task}. These options are for embeddings, and for "
                "the tasks similarity, classify, multilabel and regress."
            )


PLAIN = TextOptions()


class TextPreparer:
    """Tokenizes a text or a pair with `TextOptions` applied, for windows of `length` tokens."""

    def __init__(self, model: TrainedBert, prompts: Prompts, length: int, options: TextOptions = PLAIN) -> None:
        tokenizer = model.tokenizer
        self._template = tokenizer.template
        self._length = length
        self._truncate = options.truncate
        truncates_left = tokenizer.vocabulary.settings.get("truncation_side") == "left"
        self._keep_end = truncates_left if options.keep_end is None else options.keep_end
        if options.prompt_name is not None:
            self.prompt = prompts.named(options.prompt_name, model.name)
        else:
            self.prompt = prompts.default if options.prompt is None else options.prompt
        self.prompt_ids = tokenizer.pieces([self.prompt])[0] if self.prompt else []
        if self.prompt_ids and 2 * len(self.prompt_ids) > self._template.room(length, 2):
            raise InputError(
                f"The prompt has {len(self.prompt_ids):,} tokens, and may take up to half of the window of "
                f"{length:,}. Give {option('prompt')} a shorter one."
            )

    def __call__(
        self, texts: Sequence[str], tokenizer: CountingTokenizer, counts: Counts
    ) -> tuple[list[int], list[list[int]]]:
        """Returns the prompt ids to repeat in every window, and each text's other ids."""
        # The prompt is tokenized with the text, because its end and the text's start may make one token.
        segments = tokenizer.pieces([self.prompt + texts[0], *texts[1:]] if self.prompt else texts)
        lengths = list(map(len, segments))
        room = self._template.room(self._length, len(texts))
        if sum(lengths) <= room:
            return [], segments
        if self._truncate:
            counts[TRUNCATED.about(self._length)] += 1
            kept = zip(segments, truncate_lengths(lengths, room), strict=True)
            return [], [ids[len(ids) - size :] if self._keep_end else ids[:size] for ids, size in kept]
        first = segments[0]
        shared = 0
        while shared < min(len(first), len(self.prompt_ids)) and first[shared] == self.prompt_ids[shared]:
            shared += 1
        return first[:shared], [first[shared:], *segments[1:]]
