"""The tasks' earlier interface, until its callers have moved."""

from dataclasses import replace
from importlib import import_module
from typing import Any, ClassVar

from bertsmith.tasks.predictor import PLAIN, Predictor, TextOptions


def new_options(old: Any) -> TextOptions:
    return TextOptions(truncate=old.truncate, prompt=old.prompt, prompt_name=old.prompt_name, keep_end=old.keep_end)


class _Adapted(Predictor):
    def __init__(self, old: Any) -> None:
        self.old = old
        self.forward = old.outputs

    def encode(self, texts: Any, tokenizer: Any, counts: Any) -> Any:
        return self.old.windows(texts, tokenizer, counts)

    def reduce(self, outputs: Any) -> Any:
        return self.old.read(outputs)

    def decode(self, texts: Any, windows: Any, outputs: Any) -> Any:
        return self.old.answer(texts, windows, outputs)

    def texts_to_check(self, texts: Any) -> Any:
        return texts if hasattr(self.old, "no_answer") else ()

    def null_prediction(self, reason: str) -> Any:
        return self.old.no_answer(reason)


def adapted(predictor: Any) -> Predictor:
    return predictor if isinstance(predictor, Predictor) else _Adapted(predictor)


class _Old:
    takes_pieces: ClassVar[bool] = True

    def outputs(self: Any, batch: Any, rows: Any) -> Any:
        return self.forward(batch, rows)

    def windows(self: Any, sides: Any, tokenizer: Any, remarks: Any) -> Any:
        return self.encode(sides, tokenizer, remarks)

    def read(self: Any, vectors: Any) -> Any:
        return self.reduce(vectors.detach())

    def answer(self: Any, sides: Any, windows: Any, readings: Any) -> Any:
        return self.decode(sides, windows, readings)


class LegacyEmbed(_Old):
    @classmethod
    def of(cls: Any, model: Any, options: Any = PLAIN) -> Any:
        return cls(model, new_options(options))


class Legacy(_Old):
    headline: ClassVar[tuple[str, ...]]
    compares_examples: ClassVar[bool]
    memorises_words: ClassVar[bool]
    needs_sharp_head: ClassVar[bool]
    needs_new_skills: ClassVar[bool]
    probe_penalty: ClassVar[float]
    gives_probabilities: ClassVar[bool]

    def __init_subclass__(cls: Any) -> None:
        if not hasattr(cls, "defaults"):
            return
        if "headline" in vars(cls):
            cls.defaults = replace(cls.defaults, best_metric=cls.headline[0])
        if "as_step" in vars(cls):
            cls.collate = cls.as_step
        name = cls.defaults.best_metric
        cls.headline = {"rmse": ("-rmse",), "spearman": ("spearman", "recall_at_1")}.get(name, (name,))
        cls.compares_examples = cls.defaults.in_batch_loss
        cls.memorises_words = cls.defaults.slow_embeddings
        cls.needs_sharp_head = cls.needs_new_skills = cls.defaults.high_lr
        cls.probe_penalty = cls.defaults.probe_penalty
        cls.gives_probabilities = hasattr(cls, "label_of")
        cls.takes_pieces = cls.reads_ahead

    def set_window(self: Any, length: int) -> None:
        self.head.settings = replace(self.settings, length=length)
        self.__init__(self.model, self.head)

    def with_options(self: Any, options: Any) -> Any:
        if (
            hasattr(options, "refuse_document_prompt")
            and not hasattr(self, "prepare")
            and not hasattr(self, "embed")
        ):
            options.refuse_document_prompt()
        return type(self)(self.model, self.head, new_options(options))

    @classmethod
    def normalised(cls: Any, data: Any, known: Any) -> Any:
        return cls.normalize_labels(data, known)

    @classmethod
    def settings_for(cls: Any, data: Any) -> Any:
        return cls.head_settings(data)

    @classmethod
    def twin_texts(cls: Any, example: Any) -> Any:
        return cls.group_texts(example)

    def start(self: Any, examples: Any, new_outputs: Any) -> None:
        self.init_head(examples, new_outputs)

    def examples_in(self: Any, windows: Any, example: Any, remarks: Any) -> Any:
        return self.encode_label(windows, example.label, remarks)

    def label_examples(self) -> list[Any]:
        return []

    def training_examples(self: Any, example: Any, tokenizer: Any, remarks: Any) -> Any:
        return self.encode_label(self.encode(example.texts, tokenizer, remarks), example.label, remarks)

    def unlabelled_examples(self: Any, example: Any, tokenizer: Any, remarks: Any) -> Any:
        windows = self.encode(example.texts, tokenizer, remarks)
        return [(windows, None, 1)] if windows else []

    def as_step(self: Any, examples: Any) -> Any:
        return self.collate(examples)

    def as_label(self: Any, answer: Any) -> Any:
        return self.to_label(answer)

    def in_words(self: Any, label: Any, sides: Any) -> Any:
        return self.describe(label, sides)

    def error(self: Any, example: Any, answer: Any) -> float:
        return float(not self.is_correct(example, answer))

    def answers(self: Any, examples: Any, ask: Any) -> Any:
        return ask((example.texts for example in examples), self)

    def evaluate(self: Any, examples: Any, ask: Any) -> Any:
        if examples[0].label is None:
            judgements = import_module("bertsmith.search.judgements").Judgements.of_pairs("", examples, {})
            encoder = import_module("bertsmith.search.scoring").SearchEncoder(replace(self.model, head=self.head))
            return import_module("bertsmith.search.evaluate").RankingTest(judgements).of_encoder(encoder, ask)
        return self.compute_metrics(examples, self.answers(examples, ask))

    def validate(self: Any, examples: Any, ask: Any) -> Any:
        if examples[0].label is None:
            return self.evaluate(examples, ask)
        return self.validation_metrics(examples, self.answers(examples, ask))
