"""A student that starts as a copy of its teacher. It learns the teacher's outputs and last hidden states."""

import zlib
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.distillation.settings import variant_count
from bertsmith.indexing import Ints, batch_slices
from bertsmith.inference.engine import Engine
from bertsmith.kernels.packed_linear import row_scales
from bertsmith.nn.config import Architecture
from bertsmith.nn.pruned import record_shapes
from bertsmith.tasks.predictor import Window, pack_windows
from bertsmith.tasks.similarity import Similarity
from bertsmith.tasks.task import Task
from bertsmith.training.objective import TaskObjective, TrainingStep, all_windows, evenly_spaced
from bertsmith.training.optimizer import Loss

MEASURED_EXAMPLES = 64  # for the variance of the targets
# A window has a fraction of its tokens swapped for others, so that the student meets words and mixtures that its
# texts lack. The fraction is drawn from this range, so a quarter of the windows stay as they are.
_SWAPPED_FRACTIONS = (-0.1, 0.3)
_MAX_LESSON_BYTES = 2**31  # past this, the teacher reads a text again whenever it is drawn


def copy_of(teacher: TrainedBert, layers: int | None, length: int | None) -> TrainedBert:
    """With `layers`, it has that many blocks, evenly spaced from the first to the last."""
    network, head = deepcopy((teacher.network, teacher.head))
    assert head is not None
    bert = network.bert
    if layers:
        bert.blocks = nn.ModuleList(bert.blocks[index] for index in _spread_blocks(network.config, layers))
        record_shapes(bert, network, head.network)
    head.settings = replace(head.settings, length=length or head.settings.length)
    # Trained embeddings would drift away from those of the words that the texts lack.
    bert.embeddings.requires_grad_(False)
    head.network.train_pooler_if_used()
    return replace(teacher, network=network, head=head, heads=frozenset())


def _spread_blocks(teacher: Architecture, layers: int) -> list[int]:
    """The student keeps the teacher's pattern of local and global blocks, which a config gives by its period."""
    chosen: list[int] = []
    for index, ideal in enumerate(np.linspace(0, teacher.num_hidden_layers - 1, layers).round().tolist()):
        candidates = [
            other
            for other in range(teacher.num_hidden_layers)
            if other not in chosen and teacher.kind_of_block(other) == teacher.kind_of_block(index)
        ]
        chosen.append(candidates[np.abs(np.array(candidates) - ideal).argmin()])
    return chosen


def variance(targets: Tensor) -> Tensor:
    """Of targets [N, C]. A squared error is divided by it, so that a price, a logit and a vector count alike."""
    return targets.var(0, correction=0).mean() + 1e-4 * targets.square().mean() + 1e-12


class Lesson(NamedTuple):
    """A window, and what the teacher made of it."""

    window: Window
    outputs: Tensor  # [R, C]
    codes: Tensor  # [T, H]: the last hidden states in int8,
    scales: Tensor  # [T, 1]: to be multiplied by these


@dataclass(kw_only=True)
class Distillation(TaskObjective):
    teacher: Task
    _lessons: dict[tuple[bytes, int, int], Lesson] = field(default_factory=dict)
    _lesson_bytes: int = 0

    dropout = False

    def losses(self, step: TrainingStep) -> list[Loss]:
        windows = all_windows(step.examples)
        outputs = sum(map(self._output_count, windows))
        epoch = step.cursor[0]
        return [partial(self._loss, own, epoch, step.tokens, outputs) for own in self._micro_batches(windows)]

    def _micro_batches(self, windows: list[Window]) -> list[list[Window]]:
        """This rank's."""
        sizes = [len(window.ids) for window in windows]
        own = self.hardware.ranks.shard(sizes)
        return [windows[own][run] for run in batch_slices(sizes[own], self.settings.micro_batch_tokens)]

    def _loss(self, windows: list[Window], epoch: int, step_tokens: int, step_outputs: int) -> Tensor:
        """The squared gap between logits teaches as well as a softened softmax (Kim et al., 2021), for any task."""
        lessons = self._lessons_for(windows, epoch)
        hidden, outputs = self._run([lesson.window for lesson in lessons])
        their_hidden, their_outputs = self._targets(lessons)
        hidden_variance, output_variance = self._variances
        hidden_loss = functional.mse_loss(hidden, their_hidden) / hidden_variance * len(hidden) / step_tokens
        output_loss = functional.mse_loss(outputs, their_outputs) / output_variance * len(outputs) / step_outputs
        return hidden_loss + output_loss

    def random_projections(self, tokens: int, seed: int) -> Iterator[Loss]:
        """Losses on a sample of the texts, whose gradients show how much the outputs depend on each part."""
        dataset = self.dataset
        order = np.random.default_rng([self.settings.seed, seed]).permutation(len(dataset.examples))
        count = np.searchsorted(dataset.sizes[order].cumsum(), tokens) + 1
        windows = all_windows(dataset.examples[index] for index in order[:count])
        windows = windows[next(batch_slices((len(window.ids) for window in windows), tokens))]

        def projection(windows: list[Window]) -> Tensor:
            _, outputs = self._run([self._swapped(window, variant=0) for window in windows])
            return (outputs * torch.randn_like(outputs)).sum() / self._variances[1].sqrt()

        return (partial(projection, own) for own in self._micro_batches(windows))

    def _run(self, windows: list[Window]) -> tuple[Tensor, Tensor]:
        """The student's last hidden states, and its outputs."""
        batch, _ = pack_windows(windows)
        with self.hardware.autocast():
            hidden = self.task.head.network.bert.encode(batch).float()
        return hidden, _outputs_from(hidden, windows, self.task)

    def _output_count(self, window: Window) -> int:
        return 1 if isinstance(self.task, Similarity) else len(window.rows)

    def _targets(self, lessons: Sequence[Lesson]) -> tuple[Tensor, Tensor]:
        _, *tensors = zip(*lessons, strict=True)
        outputs, codes, scales = (torch.cat(parts).to(self.hardware.device) for parts in tensors)
        return codes * scales, outputs

    @cached_property
    def _variances(self) -> list[Tensor]:
        windows = [example.windows[0] for example in evenly_spaced(self.dataset.examples, MEASURED_EXAMPLES)]
        return list(map(variance, self._targets(self._lessons_for(windows, epoch=0))))

    # The teacher reads a window when it is first drawn.

    def _lessons_for(self, windows: Sequence[Window], epoch: int) -> list[Lesson]:
        keys = []
        for window in windows:
            ids = np.asarray(window.ids).tobytes()
            keys.append((ids, len(window.rows), (epoch + zlib.crc32(ids)) % self._variants))
        new = {key: window for key, window in zip(keys, windows, strict=True) if key not in self._lessons}
        variants = [self._swapped(window, variant) for (*_, variant), window in new.items()]
        taught = dict(zip(new, self._teach(variants), strict=True))
        if self._lesson_bytes < _MAX_LESSON_BYTES:
            self._lessons |= taught
            self._lesson_bytes += sum(lesson.codes.nbytes + lesson.outputs.nbytes for lesson in taught.values())
        return [taught.get(key) or self._lessons[key] for key in keys]

    @torch.no_grad()
    def _teach(self, windows: list[Window]) -> list[Lesson]:
        if not windows:
            return []
        whole = [window._replace(rows=range(len(window.ids))) for window in windows]
        engine = Engine(self.teacher.model, self.hardware.for_teaching())
        hidden = torch.cat(engine.run(whole, self.teacher.head.network.bert.encode))
        outputs = _outputs_from(hidden.to(self.hardware.device), windows, self.teacher).cpu()
        scales = row_scales(hidden)
        codes = (hidden / scales).round().to(torch.int8)
        lengths = [len(window.ids) for window in windows]
        counts = list(map(self._output_count, windows))
        return list(map(Lesson, windows, outputs.split(counts), codes.split(lengths), scales.split(lengths)))

    @cached_property
    def _variants(self) -> int:
        return variant_count(self.settings, self.dataset)

    def _swapped(self, window: Window, variant: int) -> Window:
        ids = np.asarray(window.ids)
        random = np.random.default_rng([self.settings.seed, zlib.crc32(ids.tobytes()), variant])
        is_swapped = (random.random(len(ids)) < random.uniform(*_SWAPPED_FRACTIONS)) & self._is_word[ids]
        others = self._replacements[random.integers(len(self._replacements), size=len(ids))]
        return window._replace(ids=np.where(is_swapped, others, ids))

    @cached_property
    def _replacements(self) -> Ints:
        """Half are the vocabulary's words, and half are drawn from the texts."""
        words = np.flatnonzero(self._is_word)
        in_texts = np.concatenate([window.ids for window in all_windows(self.dataset.examples)])
        return np.concatenate(
            [words, np.random.default_rng(0).choice(in_texts[self._is_word[in_texts]], len(words))]
        )

    @cached_property
    def _is_word(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(len(self.task.tokenizer)), self.task.tokenizer.vocabulary.ordinary_ids)


def _outputs_from(hidden: Tensor, windows: list[Window], task: Task) -> Tensor:
    """From the last hidden states to the logits, or to each window's embedding."""
    network = task.head.network
    outputs = network.read(network.gather(hidden, *pack_windows(windows)))
    if isinstance(task, Similarity):
        return task.unit_vectors(outputs, [len(window.rows) for window in windows])
    return outputs
