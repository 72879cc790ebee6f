"""What the training loop and the inference engine ask of a task."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from bertsmith.indexing import Ints
from bertsmith.nn.batch import PackedBatch, pack
from bertsmith.notes import counted, warn
from bertsmith.text.readability import BLANK, UNREADABLE, CountingTokenizer
from bertsmith.text.template import Span, Template

Loss = Callable[[], Tensor]
_MOST_LOSS_POINTS = 256


class Step(Protocol):
    """The data of one update of the weights."""

    @property
    def tokens(self) -> int: ...
    @property
    def longest(self) -> int: ...
    @property
    def tallies(self) -> dict[str, int]:
        """Whatever the task wants summed over the run."""

    @property
    def cursor(self) -> Sequence[int]:
        """Where the next step starts."""

    @property
    def epochs(self) -> float:
        """How many are done once this step is."""


@dataclass
class Progress:
    """What a run has done so far."""

    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    epochs: float = 0.0
    longest: int = 0
    cursor: Sequence[int] = ()
    tallies: dict[str, int] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)  # a row for each validation
    losses: list[list[float]] = field(default_factory=list)  # for runs of steps: how many, and their summed loss

    def add_loss(self, loss: float) -> None:
        """The runs double in length as the steps grow in number, so a curve always has a few hundred points."""
        if not self.losses or self.losses[-1][0] == self.losses[0][0]:
            if len(self.losses) == _MOST_LOSS_POINTS:
                self.losses = np.reshape(self.losses, (-1, 2, 2)).sum(1).tolist()
            self.losses.append([0, 0])
        self.losses[-1][0] += 1
        self.losses[-1][1] += loss

    def add(self, step: Step, seconds: float) -> None:
        self.steps += 1
        self.tokens += step.tokens
        self.seconds += seconds
        self.epochs = step.epochs
        self.cursor = step.cursor
        self.longest = max(self.longest, step.longest)
        self.tallies = {name: self.tallies.get(name, 0) + count for name, count in step.tallies.items()}


class Objective(Protocol):
    def steps(self, cursor: Sequence[int]) -> Iterator[Step]: ...

    def losses(self, step: Any) -> list[Loss]:
        """One for each of this rank's micro-batches. All ranks' sum to the step's loss, however it is divided."""

    def validate(self, progress: Progress, quick: bool) -> dict[str, float]: ...


class Window(NamedTuple):
    """What the encoder reads at once."""

    ids: list[int] | NDArray[Any]
    first_length: int  # how many of them are in the first segment
    rows: Sequence[int]  # the tokens whose vectors the task wants
    part: int = 0  # which of an input's texts it reads, where they are read apart
    places: Sequence[tuple[int, int]] = ()  # where its rows stand in the text
    word_edges: NDArray[np.bool_] | None = None  # [R, 2]: whether a word starts at each place, and whether one ends

    @staticmethod
    def of(template: Template, sides: Sequence[Sequence[int]], rows: Sequence[int] = ()) -> "Window":
        """One text or two, with their special tokens."""
        return Window(template.wrap(sides), template.first_length([len(side) for side in sides]), rows)


Result = TypeVar("Result")
# Long work, as a generator that returns its result. It yields windows and is sent their readings,
# or yields `PAUSE`. Wherever it yields, a server can turn to other requests, or drop this one.
Stepwise = Generator[Sequence[Window], list[Any], Result]
PAUSE: Sequence[Window] = ()


def stepwise(answer: Any) -> Stepwise[Any]:
    """What `Predictor.answer` gave, whether that is the answer or the steps to it."""
    if isinstance(answer, Generator):
        return (yield from answer)
    return answer


def pack_windows(windows: Sequence[Window]) -> tuple[PackedBatch, Ints | None]:
    """The batch, and the rows that are wanted of it. None stands for all."""
    packed = pack([window.ids for window in windows], [window.first_length for window in windows])
    counts = [len(window.rows) for window in windows]
    if sum(counts) == len(packed.ids):
        return packed, None
    rows = np.array([row for window in windows for row in window.rows], dtype=np.int64)
    return packed, np.repeat(packed.starts, counts) + rows


class Predictor(Protocol):
    takes_pieces: ClassVar[bool]  # whether it wants just the ids of its sides, which can be worked out ahead

    def outputs(self, batch: PackedBatch, rows: Ints | None) -> Tensor:
        """[R, C], by the network."""

    def windows(self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]) -> list[Window]:
        """`sides` is one text, or the two of a pair. Whatever the user should know is counted in `remarks`."""

    def read(self, vectors: Tensor) -> Any:
        """Reduces one window's rows of the outputs, which are on the CPU, to what the answer needs."""

    def answer(self, sides: Sequence[str], windows: list[Window], readings: list[Any]) -> Any:
        """The answer, or a `Stepwise` if that takes long or needs more windows read."""


class Abstaining:
    """A predictor that gives no answer to a blank or unreadable input. The engine then runs nothing for it."""

    answer_keys: ClassVar[tuple[str, ...]]
    # Whether a pair with one blank text has no answer. A classifier can do without a title.
    needs_both_texts = True

    def texts_to_read(self, sides: Sequence[str]) -> Sequence[str]:
        """What of an input has to be readable."""
        return sides

    def why_no_answer(self, sides: Sequence[str], tokenizer: CountingTokenizer) -> str | None:
        reasons = [tokenizer.why_unreadable(text) for text in self.texts_to_read(sides)]
        if UNREADABLE in reasons:
            return UNREADABLE
        return BLANK if BLANK in reasons and (self.needs_both_texts or None not in reasons) else None

    def no_answer(self, reason: str) -> Any:
        return dict.fromkeys(self.answer_keys) | {"reason": reason}


class JoinedText:
    """A text, or a pair with its separator, as one run of tokens for windows to slide over."""

    def __init__(self, template: Template, sides: Sequence[Sequence[int]]) -> None:
        self.template = template
        self.ids = template.join(sides)
        self._lengths = [len(side) for side in sides]

    @property
    def starts(self) -> list[int]:
        """Where each text starts among the ids."""
        return [start - len(self.template.opening) for start in self.template.starts(self._lengths)]

    def row(self, span: Span, place: int) -> int:
        """Where the token at this place stands in the window of this span."""
        return len(self.template.opening) + place - span.start

    def window(self, span: Span, rows: Sequence[int] = ()) -> Window:
        """A span that lacks the separator is read as a single text."""
        ids = self.template.wrap([self.ids[span.start : span.end]])
        separator = self._lengths[0]
        if len(self._lengths) > 1 and span.start <= separator < span.end:
            first_length = self.template.first_length([separator - span.start, span.end - self.starts[1]])
            return Window(ids, first_length, rows)
        return Window(ids, len(ids), rows)


def read_in_windows(length: int) -> str:
    return f"longer than the window of {length} tokens, and read in windows"


def unanswered(reason: str) -> str:
    return f"{'blank' if reason == BLANK else 'unreadable with this vocabulary'}, and got no answer"


def say_remarks(remarks: Counter[str], noun: str) -> None:
    for remark, count in (+remarks).items():
        warn(f"{counted(count, noun)} {'was' if count == 1 else 'were'} {remark}.")
