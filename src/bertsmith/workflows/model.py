"""A trained model, ready to answer."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bertsmith.corpus.parts import Part
from bertsmith.corpus.token_cache import prepare
from bertsmith.errors import check_choice
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.options import AnyPath, Columns, ReadOptions
from bertsmith.files.sources import Paths, Texts, is_one, listed, open_source
from bertsmith.inference.engine import Engine, Input
from bertsmith.nn.hardware import Hardware
from bertsmith.notes import counted, note
from bertsmith.store.config import read_pooling
from bertsmith.store.folder import MASKED_WORD, TrainedBert, read_model
from bertsmith.tasks.embed import Embed, Vector
from bertsmith.tasks.fill import Fill, mask_pattern
from bertsmith.tasks.next_sentence import NextSentence
from bertsmith.tasks.pretraining import Scorer
from bertsmith.tasks.protocol import Predictor
from bertsmith.workflows.info import describe_shape

_PREDICTORS: dict[str, Callable[[TrainedBert], Predictor]] = {"fill": Fill, "next": NextSentence}


class Model:
    """Get one from `bertsmith.load` or `bertsmith.pretrain`."""

    def __init__(self, files: ModelFiles, hardware: Hardware) -> None:
        self._files, self._hardware = files, hardware
        self._bert, self._record = read_model(files)
        self._engine = Engine(self._bert, hardware)
        self.tokenizer = self._bert.tokenizer
        self.run: dict[str, Any] | None = self._record.run if self._record else None

    def predict(self, inputs: Input | Iterable[Input], *, task: str | None = None) -> Any:
        """The task is `fill`, or `next` for a pair without a mask. One input gives one result; a list, a list."""
        results = list(stream_predictions(self, listed(inputs), task))
        return results[0] if is_one(inputs) else results

    def embed(self, inputs: Input | Iterable[Input]) -> NDArray[np.float32]:
        """[H] for one input, and [N, H] for a list."""
        row = np.dtype((np.float32, (self._bert.network.config.hidden_size,)))
        vectors: NDArray[Any] = np.fromiter(stream_embeddings(self, listed(inputs)), row)
        return vectors[0] if is_one(inputs) else vectors

    def evaluate(
        self,
        data: Paths | None = None,
        *,
        texts: Texts | None = None,
        text_column: Columns | None = None,
        header: bool | None = None,
        format: str | None = None,
        encoding: str | None = None,
    ) -> dict[str, Any]:
        """Scores masked words and next sentences on a corpus. `rows` counts its documents."""
        self._bert.require(MASKED_WORD)
        corpus = prepare(
            open_source(data, texts, ReadOptions.given(text_column, header, format, encoding)), self.tokenizer
        )
        note(f"Scoring {counted(len(corpus.tokens), 'token')}.")
        metrics = Scorer(self._bert, self._hardware)(Part.whole(corpus))
        return {"task": "fill", "rows": corpus.documents, "metrics": metrics}

    def info(self) -> dict[str, Any]:
        """The shape, where the parameters are, and what has been trained."""
        info = describe_shape(self._bert.network.config)
        return info | {
            "task": "fill" if MASKED_WORD in self._bert.heads else None,
            "max_length": self._bert.positions,
            "head_parameters": {
                f"{head}_head": info["head_parameters"][f"{head}_head"] for head in sorted(self._bert.heads)
            },
            "finished": self._record.finished if self._record else True,
        }

    def __repr__(self) -> str:
        return f"<bertsmith.Model {self._bert.name!r} on {self._hardware}>"


def load(model: AnyPath, *, device: str | None = None, precision: str = "auto") -> Model:
    """Opens a model folder, or a BERT on the Hugging Face hub."""
    hardware = Hardware.choose(device, precision)
    loaded = Model(ModelFiles.locate(model), hardware)
    if loaded._record and not loaded._record.finished:
        note(f"{model} is from a run that was interrupted or has not finished. Its training command resumes it.")
    return loaded


def stream_predictions(model: Model, inputs: Iterable[Input], task: str | None) -> Iterator[dict[str, Any]]:
    predictor_for, mask = cache(lambda task: _PREDICTORS[task](model._bert)), mask_pattern(model.tokenizer)
    if task is not None:
        check_choice("--task", task, _PREDICTORS)

    def choose(sides: list[str]) -> Predictor:
        return predictor_for(task or ("next" if len(sides) == 2 and not any(map(mask.search, sides)) else "fill"))

    return model._engine.answers(inputs, choose)


def stream_embeddings(model: Model, inputs: Iterable[Input]) -> Iterator[Vector]:
    embed = Embed(model._bert, read_pooling(model._files))
    return model._engine.answers(inputs, lambda _: embed)
