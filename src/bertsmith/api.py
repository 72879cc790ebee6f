"""The public functions. Each imports its feature when it is called, because importing torch takes seconds."""

from typing import TYPE_CHECKING, Any

from bertsmith.options import (
    AuditOptions,
    ConvertOptions,
    DistillOptions,
    FinetuneOptions,
    LoadOptions,
    PretrainOptions,
    VocabOptions,
)
from bertsmith.results import Conversion, SuspectRow
from bertsmith.signatures import function_of

if TYPE_CHECKING:
    from bertsmith.files.model_files import ModelFiles
    from bertsmith.model import Model
    from bertsmith.runtime.hardware import Hardware
    from bertsmith.text.tokenizer import Tokenizer


@function_of(LoadOptions)
def load(options: LoadOptions) -> "Model":
    """Opens a model.

    Returns:
        The model, ready for inference.

    Raises:
        InputError: If the model cannot be found, downloaded or read.
    """
    from bertsmith.model import load_model

    return load_model(options)


@function_of(VocabOptions)
def train_vocab(options: VocabOptions) -> "Tokenizer":
    """Learns a vocabulary from raw text.

    A data frame works wherever a file does.

    Returns:
        The tokenizer of the new vocabulary.

    Raises:
        InputError: For a mistake in a file or an argument.
    """
    from bertsmith.pretraining import vocabulary

    return vocabulary.train_vocab(options)


@function_of(PretrainOptions)
def pretrain(options: PretrainOptions) -> "Model | Any":
    """Pre-trains a BERT on raw text. The same call resumes its run.

    With no budget it trains for 10 minutes, or for 40 epochs if that is sooner. A data frame works as a corpus.

    Returns:
        The trained model, whose `run` has the metrics. With `prepare_only`, a `bertsmith.results.CorpusSize`.

    Raises:
        InputError: For a mistake in a file, an argument or a model folder.
    """
    from bertsmith.pretraining import run

    return run.prepare_only(options) if options.prepare_only else _open(*run.pretrain(options))


@function_of(FinetuneOptions)
def finetune(options: FinetuneOptions) -> "Model | Any":
    """Fine-tunes a model on labelled data. The same call resumes its run.

    A data frame works wherever a file does.

    Returns:
        The model of the best epoch, whose `run` has the validation metrics. With `dry_run`, a
        `bertsmith.results.DryRun`.

    Raises:
        InputError: For a mistake in a file, an argument or a model folder.
    """
    if options.dry_run:
        from bertsmith.finetuning.data import dry_run

        return dry_run(options)
    from bertsmith.finetuning import run

    return _open(*run.finetune(options))


@function_of(DistillOptions)
def distill(options: DistillOptions) -> "Model":
    """Trains a smaller, faster copy of a fine-tuned model. The same call resumes its run.

    A data frame works wherever a file does.

    Returns:
        The student, whose `run` compares it with the teacher.

    Raises:
        InputError: For a mistake in a file, an argument or a model folder.
    """
    from bertsmith.distillation import run

    return _open(*run.distill(options))


@function_of(AuditOptions)
def audit(options: AuditOptions) -> list[SuspectRow]:
    """Finds the rows that are most likely mislabelled, and equal texts with different labels.

    A data frame works wherever a file does.

    Returns:
        A `bertsmith.results.SuspectRow` for each suspect, worst first.

    Raises:
        InputError: For a mistake in a file, an argument or a model folder.
    """
    from bertsmith.finetuning import audit

    return audit.audit(options)


@function_of(ConvertOptions)
def convert(options: ConvertOptions) -> Conversion:
    """Converts a checkpoint of Google's TensorFlow code, or of BERT-pytorch, to a model folder.

    Neither tool has to be installed, and no code from the file is run. Of several checkpoints, it takes the latest.

    Returns:
        A `bertsmith.results.Conversion`: what was read, and what the new folder holds.

    Raises:
        InputError: If the checkpoint is damaged, is of another network, or does not fit the vocabulary.
    """
    from bertsmith.conversion import run

    return run.convert(options)


def _open(files: "ModelFiles", hardware: "Hardware") -> "Model":
    from bertsmith.inference.loaded import LoadedModel
    from bertsmith.model import Model

    return Model(LoadedModel(files, hardware))
