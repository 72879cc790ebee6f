"""The model card, README.md."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bertsmith.checkpoint.folder import HEAD_NAMES, TrainedBert
from bertsmith.checkpoint.record import Record
from bertsmith.files.atomic import write_text
from bertsmith.notes import counted
from bertsmith.task_table import LabelKind

_MAX_SHOWN_LABELS = 200
_HOW_TRAINED = {"pretrain": "Pre-trained", "finetune": "Fine-tuned", "distill": "Distilled"}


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
