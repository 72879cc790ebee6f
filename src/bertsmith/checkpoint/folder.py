"""Reading and writing a whole model: a Hugging Face folder with its model card, or the bytes in a pickle."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from bertsmith.checkpoint import sbert, weights
from bertsmith.checkpoint.families import FAMILIES
from bertsmith.checkpoint.head import Head, read_head, read_head_settings, remove_pooling_layer
from bertsmith.checkpoint.output import finish_killed_save
from bertsmith.checkpoint.record import EXPORT, VOCABULARY, Record, read_record
from bertsmith.errors import InputError, check_range
from bertsmith.files.atomic import write_json, write_text
from bertsmith.files.cache import cached
from bertsmith.files.model_files import GOOGLE_CONFIG_FILE, ModelFiles, refuse_foreign_checkpoint
from bertsmith.files.paths import CONFIG_FILE, MODULES_FILE, SETTINGS_PATTERNS, WEIGHTS_FILE, hash_values
from bertsmith.nn.bert import PretrainingBert
from bertsmith.nn.config import MAX_POSITIONS, Architecture
from bertsmith.nn.pruned import remove_zeros, with_zeros
from bertsmith.notes import counted, option, warn
from bertsmith.task_table import LabelKind, gives_embeddings
from bertsmith.text.tokenizer import Tokenizer
from bertsmith.text.vocabulary_files import read_vocabulary, write_vocabulary

MASKED_WORD, NEXT_SENTENCE = "masked_word", "next_sentence"
HEAD_NAMES = {MASKED_WORD: "masked-word head", NEXT_SENTENCE: "next-sentence head"}
_MAX_SHOWN_LABELS = 200
_HOW_TRAINED = {"pretrain": "Pre-trained", "finetune": "Fine-tuned", "distill": "Distilled"}
# These keys of config.json describe the head that a checkpoint had, or the way that it was stored.
_OUTDATED_BY_TRAINING = (
    *("id2label", "label2id", "num_labels", "_num_labels", "problem_type", "finetuning_task"),
    *("sbert_ce_default_activation_function", "sentence_transformers"),
    *("_name_or_path", "dtype", "torch_dtype", "transformers_version", "transformers_weights"),
)


@dataclass(frozen=True)
class TrainedBert:
    """A network with its tokenizer, and which parts of it have been trained."""

    name: str
    network: PretrainingBert
    tokenizer: Tokenizer
    heads: frozenset[str] = frozenset()  # the trained pre-training heads
    positions: int = 0  # how many positions were trained
    sinusoidal: bool = False
    head: Head | None = None  # a task's head, on the same encoder
    pooling: Callable[[], sbert.Pooling] = sbert.Pooling  # read on demand, as only embeddings need it
    sentence_order: bool = False  # the next-sentence head tells a pair from the same pair swapped
    cross_encoder: sbert.CrossEncoder = field(default_factory=sbert.CrossEncoder)
    continued_positions: bool = False  # the embeddings past `positions` continue the pattern of the trained ones
    tokens_from_scratch: int | None = None  # all the tokens that it has trained on, where that is known

    @property
    def own_head(self) -> Head | None:
        """The head that predicts by default. A model with both kinds of head counts as a pre-trained one."""
        return None if MASKED_WORD in self.heads else self.head

    @property
    def embedding_length(self) -> int:
        """The length of a window for embeddings, in tokens."""
        length = self.positions
        if self.head and gives_embeddings(self.head.settings.task):
            length = self.head.settings.length
        return max(self.tokenizer.template.size() + 1, min(length, self.pooling().max_length or length))

    def require(self, head: str) -> None:
        """Refuses a model whose pre-training head of this name is absent or untrained."""
        config = self.network.config
        if head == NEXT_SENTENCE and not config.has_next_sentence:
            raise InputError(
                f"{self.name} is a {config.family} model, which has no {HEAD_NAMES[head]}. "
                f"Put a [MASK] in the pair, or compare its texts with {option('task', 'similarity')}."
            )
        if head not in self.heads:
            raise InputError(
                f"{self.name} has no trained {HEAD_NAMES[head]}, so its predictions would be random. "
                "Use another model, or train the head with `bertsmith pretrain --model`."
            )


def read_model(files: ModelFiles, to_train: bool = False) -> tuple[TrainedBert, Record | None]:
    """Loads a model and its record. A head that we cannot run is refused, or with `to_train` left out."""
    name = files.name
    finish_killed_save(files.folder)
    record = read_record(files)
    _check_is_a_model(files, record)
    config = _read_config(files)
    family = FAMILIES[config.family]
    tokenizer = Tokenizer(sbert.with_declared_casing(read_vocabulary(files), files))
    positions = _trained_positions(files, config, record)
    network = weights.empty_network(config, name)
    stored = family.normalize_names(weights.read_weights(files))

    settings = read_head_settings(files, record, family, stored, positions)
    naming = settings.naming(family) if settings else family.naming(family.pretraining_class)
    head_names = Head.empty(network.bert, settings).stored_names() if settings else set()
    unused = weights.unused_head_tensors(network, stored.keys() - head_names, name)
    if settings and settings.pooling:
        if remove_pooling_layer(stored, naming, config, settings.pooling):
            network = weights.empty_network(replace(config, num_hidden_layers=config.num_hidden_layers - 1), name)
        else:
            settings = replace(settings, pooling="")
    absent = weights.load_network(network, stored, naming, name)
    remove_zeros(network.bert, network)
    is_json = tokenizer.vocabulary.pipeline is not None or files.has("tokenizer.json")
    weights.check_vocabulary_size(network, len(tokenizer), name, is_json)

    head = None
    if unused:
        _refuse_unknown_head(name, unused, to_train)
    elif settings:
        head = read_head(network.bert, settings, stored, name, has_pooler="bert.pooler" not in absent)
    pooling = cache(partial(sbert.read_pooling, files, config.hidden_size))
    model = TrainedBert(
        name, network, tokenizer, present_heads(config, absent), positions, head=head, pooling=pooling
    )
    if head and sbert.can_be_cross_encoder(head.settings.task):
        model = replace(model, cross_encoder=sbert.read_cross_encoder(files, head.settings.task))
    if record:
        model = replace(
            model,
            heads=model.heads & set(map(str, record.trained_heads)),
            sinusoidal=record.sinusoidal,
            sentence_order=record.sentence_order,
            continued_positions=record.continued_positions,
            tokens_from_scratch=record.tokens_from_scratch,
        )
    return model, record


def present_heads(config: Architecture, absent: set[str]) -> frozenset[str]:
    """Returns the pre-training heads that work although these modules are missing."""
    heads = set() if MASKED_WORD in absent else {MASKED_WORD}
    if config.has_next_sentence and absent <= {MASKED_WORD}:  # it needs the pooler too
        heads.add(NEXT_SENTENCE)
    return frozenset(heads)


def _check_is_a_model(files: ModelFiles, record: Record | None) -> None:
    if record and record.kind == VOCABULARY:
        raise InputError(f"{files.name} is a vocabulary, not a model. Train one with `bertsmith pretrain --vocab`.")
    if record and record.kind == EXPORT:
        raise InputError(f"{files.name} is an export, for ONNX Runtime. Give the model that it was made from.")
    if files.has("adapter_config.json") or files.root.has("adapter_config.json"):
        raise InputError(
            f"{files.name} has an adapter, such as LoRA, in adapter_config.json, and bertsmith applies none. "
            f"{weights.MERGE_ADAPTER} If it is merged already, remove that file."
        )


def _read_config(files: ModelFiles) -> Architecture:
    refuse_foreign_checkpoint(files.folder)
    stored = files.settings(CONFIG_FILE) or files.settings(GOOGLE_CONFIG_FILE)
    if not stored:
        raise InputError(f"{files.name} is not a model folder: it has no {CONFIG_FILE}.")
    return parse_config(stored, files.name)


def parse_config(stored: dict[str, Any], name: str) -> Architecture:
    model_type = str(stored.get("model_type", "bert"))
    if model_type not in FAMILIES:
        raise InputError(f"{name} has the architecture {model_type}. bertsmith runs {', '.join(FAMILIES)}.")
    if stored.get("auto_map"):
        raise InputError(f"{name} is a custom-code model, and bertsmith runs no code from a model's folder.")
    if stored.get("is_decoder"):
        raise InputError(f"{name} is a decoder model. bertsmith runs encoders only.")
    if stored.get("transformers_weights") not in (None, WEIGHTS_FILE, f"{WEIGHTS_FILE}.index.json"):
        raise InputError(
            f"The config of {name} names another file of weights, in transformers_weights. "
            f"Rename that file to {WEIGHTS_FILE}, and remove the setting."
        )
    try:
        return replace(FAMILIES[model_type].read_config(stored), family=model_type, stored_config=stored)
    except InputError as error:
        raise InputError(f"The config of {name}: {error}") from None
    except (AttributeError, ArithmeticError, LookupError, TypeError):
        raise InputError(f"The config of {name} is damaged. Restore it, or download it again.") from None


def _refuse_unknown_head(name: str, tensors: list[str], to_train: bool) -> None:
    described = weights.describe_tensors(tensors)
    fault = f"{name} has a head that bertsmith cannot run or its config does not name: {described}."
    if not to_train:
        raise InputError(f"{fault} To train a new head on its encoder, use `bertsmith finetune --model`.")
    warn(f"{fault} Training starts from its encoder alone.")


def _trained_positions(files: ModelFiles, config: Architecture, record: Record | None) -> int:
    if record:
        check_range(f"trained_positions of {files.name}", record.trained_positions, 3, MAX_POSITIONS)
        return min(config.max_position_embeddings, record.trained_positions)
    # `save_pretrained` drops our record, and keeps this.
    length = files.settings("tokenizer_config.json").get("model_max_length")
    if not isinstance(length, int) or not 3 <= length < config.max_position_embeddings:
        return config.max_position_embeddings
    # sentence-transformers lets its own setting overrule the tokenizer's.
    return min(config.max_position_embeddings, max(length, sbert.declared_length(files) or 0))


def write_model(folder: Path, model: TrainedBert) -> None:
    head, config = model.head, model.network.config
    family = FAMILIES[config.family]
    if head:
        weights.write_weights(folder, head.tensors())
    else:
        tensors = with_zeros(model.network.state_dict(), config)
        weights.write_weights(folder, family.naming(family.pretraining_class).store(tensors))
    write_vocabulary(folder, model.tokenizer.vocabulary, model.positions)
    stored_layers = config.num_hidden_layers + bool(head and head.settings.pooling)
    write_config(folder, replace(config, num_hidden_layers=stored_layers), head_config(model, head))
    if head is None:
        return
    # With a list of modules, sentence-transformers would open a frozen model and leave out its trained layer mix.
    with_modules = not head.settings.frozen
    if not gives_embeddings(head.settings.task):
        sbert.write_cross_encoder(folder, model.cross_encoder, with_modules)
    elif with_modules:
        sbert.write_pooling(folder, replace(model.pooling(), max_length=head.settings.length), config.hidden_size)
    elif model.pooling().prompts:
        sbert.write_model_settings(folder, model.pooling())


def write_config(folder: Path, config: Architecture, head_entries: dict[str, Any]) -> None:
    """Writes the config that the model was read with, updated with what training has changed."""
    family = FAMILIES[config.family]
    kept = {key: value for key, value in config.stored_config.items() if key not in _OUTDATED_BY_TRAINING}
    kind = {
        "architectures": [family.class_prefix + family.pretraining_class],
        "model_type": family.model_type,
        "tie_word_embeddings": True,
    }
    write_json(folder / CONFIG_FILE, {**kept, **kind, **family.write_config(config), **head_entries})


def head_config(model: TrainedBert, head: Head | None) -> dict[str, Any]:
    """Returns the head's entries in config.json."""
    return head.config() | model.cross_encoder.config() if head else {}


def write_card(folder: Path, model: TrainedBert, record: Record) -> None:
    config, run = model.network.config, record.run
    settings = model.head.settings if model.head else None
    how = _HOW_TRAINED[record.command]
    if settings and settings.frozen:
        how = "Given a head on its frozen layers, which only bertsmith runs,"
    state = "The run finished." if record.finished else "**The run has not finished.**"
    casing = "uncased" if model.tokenizer.vocabulary.lowercase else "cased"
    # As JSON, a name is one line of YAML or Markdown whatever it holds.
    base = json.dumps(record.base_model.get("name"), ensure_ascii=False)
    role = "Teacher" if record.command == "distill" else "Started from"
    start = f"- {role}: `{base[1:-1].replace('`', '')}`.\n" if record.base_model else ""
    # The hub refuses a card whose base_model is not one of its own.
    metadata = f"base_model: {base}\n" if "revision" in record.base_model else ""
    card = f"""\
---
library_name: transformers
pipeline_tag: {settings.spec.pipeline if settings else "fill-mask"}
tags: [{config.family}, bertsmith]
{metadata}---

# An encoder of type {config.family}, with {config.num_hidden_layers} layers and width {config.hidden_size}

{how} with bertsmith for {run["steps"]:,} steps, on {run["tokens"]:,} tokens. {state}

{start}- Vocabulary: {len(model.tokenizer):,} tokens, {casing}.
- {_describe_heads(model, record)}.
- Trained positions: {model.positions}. bertsmith reads a longer text in windows. Elsewhere, cut it to this length.

{_describe_metrics(run)}
{_describe_labels(settings.labels) if settings and settings.labels else ""}
`bertsmith.json` has the settings, and `metrics.jsonl` has the curves.

```python
{_usage_example(model)}
```
"""
    write_text(folder / "README.md", card)


def _describe_heads(model: TrainedBert, record: Record) -> str:
    if not model.head:
        return f"Trained heads: {', '.join(HEAD_NAMES[head] for head in sorted(model.heads)) or 'none'}"
    task = f"Task: {model.head.settings.task}, learned from {counted(record.settings['training_rows'], 'row')}"
    if not model.head.settings.pooling:
        return task
    return (
        f"{task}.\n- `config.json` counts one more layer, which only pools the text for the classifier. "
        "To train this model further, use bertsmith"
    )


def _describe_metrics(run: dict[str, Any]) -> str:
    # An unfinished run may have trained further since it was scored.
    if not run["metrics"] or run.get("scored_at_step", run["steps"]) != run["steps"]:
        return "These weights have not been scored on held-out data."
    rows = "held-out text"
    if "rows" in run:
        rows = f"{counted(run['rows'], 'validation row')}, of which {run['distinct_rows']:,} are distinct"
    summary = f"The metrics are on {rows}{', by cross-validation' if 'folds' in run else ''}."
    if run["seen_rows"] is None:
        summary += " Whether the starting model or the teacher was trained on this data is unknown."
    if run.get("kept_start"):
        summary += " Training scored lower, so the weights are those of the starting model."

    lines = [summary, "", "| Metric | Value | 95% interval | Lexical baseline |", "|---|---|---|---|"]
    for name, value in run["metrics"].items():
        interval = " to ".join(f"{end:.4f}" for end in run.get("intervals", {}).get(name, ()))
        lexical = f"{run['lexical'][name]:.4f}" if name in run.get("lexical", {}) else ""
        lines.append(f"| {name} | {value:.4f} | {interval} | {lexical} |")
    return "\n".join(lines)


def _describe_labels(labels: Sequence[str]) -> str:
    shown = json.dumps(list(labels[:_MAX_SHOWN_LABELS]), ensure_ascii=False)
    which = f"The first {_MAX_SHOWN_LABELS} of its" if len(labels) > _MAX_SHOWN_LABELS else "Its"
    return f"\n{which} {counted(len(labels), 'label')}:\n\n```json\n{shown}\n```\n"


def _usage_example(model: TrainedBert) -> str:
    if not model.head:
        text = f"A text with a {model.tokenizer.vocabulary.specials.mask} in it."
        return f'from transformers import pipeline\n\npipeline("fill-mask", model="path/to/this/folder")("{text}")'
    example: dict[str, Any] = {"text": "A text."}
    if model.head.settings.layout.sides == 2:
        example["pair"] = "Another."
    if model.head.settings.spec.label is LabelKind.CHOICE:
        example["choices"] = ["One choice.", "Another."]
    return f'import bertsmith\n\nbertsmith.load("path/to/this/folder").predict({json.dumps(example)})'


# File contents by path within the folder. Built-in types only, so that a stored pickle depends on no class of ours.
Snapshot = dict[str, bytes]


def take_snapshot(files: ModelFiles) -> Snapshot:
    """Returns a model's files as bytes, so that a pickled model opens without its folder."""
    paths = weights.weight_files(files)
    for pattern in (*SETTINGS_PATTERNS, "*/config.json"):
        paths += files.folder.glob(pattern)
        paths += (files.folder / files.subfolder).glob(pattern)
    with suppress(InputError):  # a model that we cannot embed with may still predict
        for module in files.modules() if files.root.has(MODULES_FILE) else ():
            if module.kind == "Dense":
                paths += weights.weight_files(files.inside(module.path))
    return {path.relative_to(files.folder).as_posix(): path.read_bytes() for path in dict.fromkeys(paths)}


def unpack_snapshot(name: str, snapshot: Snapshot) -> ModelFiles:
    """Writes the files into the cache, once for each distinct model."""

    def write(folder: Path) -> None:
        for path, content in snapshot.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)

    digests = {path: hashlib.sha256(content).hexdigest() for path, content in snapshot.items()}
    return ModelFiles(name, cached("model", hash_values(digests), write).pinned()).at_encoder()
