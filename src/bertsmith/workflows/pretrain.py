"""From raw text to a pre-trained BERT."""

from functools import partial
from typing import Any

from bertsmith.corpus.split import held_out_share
from bertsmith.data.dictionary import read_terms
from bertsmith.data.frames import Frame, readable_twice
from bertsmith.data.options import ColumnNames, ReadOptions
from bertsmith.data.sources import Paths, Texts, open_source
from bertsmith.data.splits import training_and_validation
from bertsmith.disk.paths import AnyPath
from bertsmith.errors import InputError
from bertsmith.runs.pretraining import PretrainJob
from bertsmith.runs.recipes import PretrainOptions
from bertsmith.runs.run import train
from bertsmith.runs.start import StartingModel
from bertsmith.runtime.hardware import CPU, Hardware
from bertsmith.text.tokenizer import Tokenizer
from bertsmith.text.vocabulary import Vocabulary
from bertsmith.text.vocabulary_files import open_vocabulary
from bertsmith.workflows.loaded import files_of
from bertsmith.workflows.model import Model


def pretrain(
    corpus: Paths | Frame | None = None,
    output: AnyPath | None = None,
    *,
    texts: Texts | None = None,
    model: AnyPath | Model | None = None,
    vocab: AnyPath | Tokenizer | None = None,
    vocab_size: int | None = None,
    cased: bool = False,
    add_words: int | None = None,
    preset: str | None = None,
    layers: int | None = None,
    hidden: int | None = None,
    heads: int | None = None,
    positions: str | None = None,
    objective: str = "mlm+nsp",
    recipe: str = "fast",
    masking: str | None = None,
    dictionary: AnyPath | None = None,
    prepare_only: bool = False,
    text_column: ColumnNames | None = None,
    header: bool | None = None,
    format: str | None = None,
    sheet: str | int | None = None,
    encoding: str | None = None,
    encoding_errors: str = "strict",
    time: str | float | None = None,
    tokens: str | float | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    valid: Paths | Frame | float | None = None,
    max_length: int | None = None,
    batch_tokens: int | None = None,
    lr: float | None = None,
    seed: int = 0,
    overwrite: bool = False,
    device: str | None = None,
    precision: str = "auto",
) -> Model | Any:
    """Pre-trains a BERT on raw text. The same call resumes its run. Settings left out follow from the recipe.

    Args:
        corpus: A file, a folder, a list of them, or a data frame.
        output: The folder to save the model in.
        texts: Documents or pairs in memory, in place of `corpus`.
        model: A model to go on from: a folder, a name on the Hugging Face hub, or a `Model`.
        vocab: A `vocab.txt`, a folder or a `Tokenizer`. By default a vocabulary is learned from the corpus.
        vocab_size: The size of the vocabulary to learn.
        cased: Keep capitals and accents.
        add_words: Give `model` tokens for this many of the words that it splits most.
        preset: "tiny", "mini", "small", "medium", "base" or "large". By default, what suits the budget.
        layers: The number of layers, in place of the preset's.
        hidden: The width, in place of the preset's.
        heads: The number of attention heads. By default, one for each 64 of the width.
        positions: "learned" (the default) or "sinusoidal".
        objective: "mlm+nsp", "mlm+sop" for sentence order, or "mlm" for masked words alone.
        recipe: "fast", or "paper" for the settings of 2018.
        masking: "token" (the default), or "word" for whole words.
        dictionary: A file of terms to mask whole, one on each line.
        prepare_only: Fill the token cache, and stop.
        text_column: A table's column of texts, by header or by number from 1, or a list of two for pairs.
        header: Whether a table's first row names its columns.
        format: The files' format, such as "text", "csv" or "jsonl". It is inferred by default, as are the columns.
        sheet: The sheet of a workbook that has several, by name or by number from 1.
        encoding: The files' encoding, UTF-8 by default.
        encoding_errors: "strict" refuses a byte that the encoding cannot read, and "replace" gives U+FFFD.
        time: A budget of training time, in seconds or as "90s", "10m" or "2h". Give one budget at most.
        tokens: A budget in tokens, such as 3_000_000 or "3M".
        steps: A budget in updates of the weights.
        epochs: A budget in passes over the data. The default is 10 minutes, or 40 epochs if that is sooner.
        valid: Text to measure on, or the share of the corpus to hold out, such as 0.2. By default up to 5%.
        max_length: The tokens in one example, 128 by default.
        batch_tokens: The tokens in one step.
        lr: The peak learning rate.
        seed: The seed of all that is random.
        overwrite: Replace another model in `output`, once this run has finished.
        device: "cpu", "cuda", "cuda:1" or "mps". By default CUDA if there is one.
        precision: "fp32", "bf16" or "fp16". "auto" follows the hardware.

    Returns:
        The trained model, whose `run` has the metrics. With `prepare_only`, a `bertsmith.results.CorpusSize`.

    Raises:
        InputError: For a mistake in a file, an argument or a model folder.
    """
    options = PretrainOptions.from_arguments(locals())
    options = options.checked(
        has_model=model is not None, has_vocabulary=vocab is not None, has_dictionary=dictionary is not None
    )
    reading = ReadOptions.from_arguments(locals())
    model = None if model is None else files_of(model)
    share = held_out_share(valid)

    def read_job(hardware: Hardware) -> PretrainJob:
        files, scored = training_and_validation(readable_twice(corpus), valid)
        valid_source = None if scored is None or share else open_source(scored, None, reading)
        return PretrainJob(
            options,
            hardware,
            open_source(files, texts, reading, valid_source),
            valid_source,
            None if vocab is None else _given_vocabulary(vocab, cased),
            None if model is None else StartingModel.at(model),
            None if dictionary is None else read_terms(dictionary, reading.encoding, reading.encoding_errors),
            share,
        )

    if prepare_only:
        return read_job(CPU).prepare_only()
    if output is None:
        raise InputError("Give an output folder for the model.")
    hardware = Hardware.for_training(device, precision)
    vocab_files = None if isinstance(vocab, Tokenizer) else vocab
    return Model(train(partial(read_job, hardware), output, hardware, overwrite, model, vocab_files), hardware)


def _given_vocabulary(vocab: AnyPath | Tokenizer, cased: bool) -> Vocabulary:
    return vocab.vocabulary if isinstance(vocab, Tokenizer) else open_vocabulary(vocab, cased)
