"""The tasks that `finetune` trains: one row each, with all that code outside `tasks/` needs to know of them.

A row names its code as "module:name", so that reading the table imports neither the tasks nor torch.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto

# What bertsmith.json calls the task of a model that is only pre-trained. It has no row.
PRETRAINING_TASK = "fill"


class LabelKind(Enum):
    """What a row of training data has as its label."""

    CLASS = auto()
    LABEL_SET = auto()
    NUMBER = auto()
    ENTITIES = auto()
    ANSWERS = auto()
    CHOICE = auto()


class HeadKind(Enum):
    """What the head outputs."""

    PER_TEXT = auto()  # outputs for a whole text or pair, through the pooler
    PER_TOKEN = auto()  # outputs for each token
    EMBEDDING = auto()  # no output layer: one vector for a text


@dataclass(frozen=True)
class TaskSpec:
    implementation: str  # a subclass of `Task`

    label: LabelKind
    label_optional: bool = False
    text_columns: tuple[int, int] = (1, 2)  # the fewest and the most
    text_titles: tuple[str, ...] = ()  # of the fields on the server's page, where the number of texts is fixed

    head: HeadKind = HeadKind.PER_TEXT
    outputs: int | None = None  # None for one output for each label

    # What other libraries call the model and its parts.
    class_suffix: str = "ForSequenceClassification"  # of the `transformers` class; the model's family is its prefix
    output_layer: str = "classifier"
    problem_type: str = ""
    output_labels: tuple[str, ...] = ()  # `id2label`, where the data names no labels
    pipeline: str = "text-classification"
    onnx_outputs: tuple[str, ...] = ("logits",)

    def has_same_head(self, other: "TaskSpec") -> bool:
        """Whether a head that was trained for one task can be trained further on the other."""
        return replace(other, implementation=self.implementation) == self


TASKS: dict[str, TaskSpec] = {
    "classify": TaskSpec(
        "bertsmith.tasks.classify:Classify",
        LabelKind.CLASS,
        problem_type="single_label_classification",
    ),
    "multilabel": TaskSpec(
        "bertsmith.tasks.multilabel:Multilabel",
        LabelKind.LABEL_SET,
        problem_type="multi_label_classification",
    ),
    "regress": TaskSpec(
        "bertsmith.tasks.regress:Regress",
        LabelKind.NUMBER,
        outputs=1,
        problem_type="regression",
        output_labels=("value",),
    ),
    "tag": TaskSpec(
        "bertsmith.tasks.tag:Tag",
        LabelKind.ENTITIES,
        text_columns=(1, 1),
        text_titles=("Text",),
        head=HeadKind.PER_TOKEN,
        class_suffix="ForTokenClassification",
        pipeline="token-classification",
    ),
    "qa": TaskSpec(
        "bertsmith.tasks.qa:QuestionAnswering",
        LabelKind.ANSWERS,
        text_columns=(2, 2),
        text_titles=("Question", "Context"),
        head=HeadKind.PER_TOKEN,
        outputs=2,
        class_suffix="ForQuestionAnswering",
        output_layer="qa_outputs",
        pipeline="question-answering",
        onnx_outputs=("start_logits", "end_logits"),
    ),
    "choice": TaskSpec(
        "bertsmith.tasks.choice:Choice",
        LabelKind.CHOICE,
        text_columns=(2, 64),
        text_titles=("Prompt", "Choices, one on each line"),
        outputs=1,
        class_suffix="ForMultipleChoice",
        pipeline="multiple-choice",
    ),
    "similarity": TaskSpec(
        "bertsmith.tasks.similarity:Similarity",
        LabelKind.NUMBER,
        label_optional=True,
        text_columns=(2, 2),
        text_titles=("Text", "Second text"),
        head=HeadKind.EMBEDDING,
        outputs=0,
        class_suffix="Model",
        pipeline="sentence-similarity",
        onnx_outputs=("embeddings",),
    ),
}


def label_kind(task: str | None) -> LabelKind | None:
    """Returns None for a task that is not known yet, or that has no row."""
    return TASKS[task].label if task in TASKS else None


def gives_embeddings(task: str | None) -> bool:
    return task in TASKS and TASKS[task].head is HeadKind.EMBEDDING
