"""The model card."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bertsmith.checkpoint.folder import HEAD_NAMES, TrainedBert
from bertsmith.checkpoint.head import HeadSettings
from bertsmith.checkpoint.record import Record
from bertsmith.files.atomic import write_text
from bertsmith.notes import counted
from bertsmith.task_table import LabelKind

_CARD = """\
---
library_name: transformers
pipeline_tag: {pipeline}
tags: [{config.family}, bertsmith]
{metadata}---

# An encoder of type {config.family}, with {config.num_hidden_layers} layers and width {config.hidden_size}

{how} with bertsmith for {run[steps]:,} steps, on {run[tokens]:,} tokens. {state}

{start}- Vocabulary: {words:,} tokens, {casing}.
- {heads}.
- Trained positions: {positions}. bertsmith reads a longer text in windows. Elsewhere, cut it to this length.

{metrics}
{labels}
`bertsmith.json` has the settings, and `metrics.jsonl` has the curves.

```python
{usage}
```
"""
_SHOWN_LABELS = 200
_PREDICT = """\
import bertsmith

bertsmith.load("path/to/this/folder").predict({{"text": "A text."{others}}})"""
_FILL = """\
from transformers import pipeline

pipeline("fill-mask", model="path/to/this/folder")("A text with a {mask} in it.")"""


def write_card(folder: Path, model: TrainedBert, record: Record) -> None:
    card = _CARD.format(
        **(_of_task(model.head.settings, record) if model.head else _of_pretraining(model)),
        **_of_base_model(record),
        config=model.network.config,
        run=record.run,
        state="The run finished." if record.finished else "**The run has not finished.**",
        words=len(model.tokenizer),
        casing="uncased" if model.tokenizer.vocabulary.lowercase else "cased",
        positions=model.positions,
        metrics=_metrics(record.run),
    )
    write_text(folder / "README.md", card)


def _metrics(run: dict[str, Any]) -> str:
    """An unfinished run may have trained on since it was scored."""
    if not run["metrics"] or run.get("scored_at_step", run["steps"]) != run["steps"]:
        return "These weights have not been scored on held-out data."
    lines = [_scored_on(run), "", "| Metric | Value | 95% interval | Lexical baseline |", "|---|---|---|---|"]
    for name, value in run["metrics"].items():
        interval = " to ".join(f"{end:.4f}" for end in run.get("intervals", {}).get(name, ()))
        lexical = f"{run['lexical'][name]:.4f}" if name in run.get("lexical", {}) else ""
        lines.append(f"| {name} | {value:.4f} | {interval} | {lexical} |")
    return "\n".join(lines)


def _scored_on(run: dict[str, Any]) -> str:
    rows = "held-out text"
    if "rows" in run:
        rows = f"{counted(run['rows'], 'validation row')}, of which {run['distinct_rows']:,} are distinct"
    sentences = [f"The metrics are on {rows}{', by cross-validation' if 'folds' in run else ''}."]
    if run["seen_rows"] is None:
        sentences.append("Whether the model that it learned from was trained on them is unknown.")
    if run.get("kept_start"):
        sentences.append("Training scored lower, so the weights are those of the starting model.")
    return " ".join(sentences)


def _of_base_model(record: Record) -> dict[str, str]:
    if not record.base_model:
        return {"metadata": "", "start": ""}
    # As JSON, a name is one line of YAML or Markdown whatever it holds.
    name = json.dumps(record.base_model["name"], ensure_ascii=False)
    role = "Teacher" if record.command == "distill" else "Started from"
    # The hub refuses a card whose base_model is not one of its own.
    on_the_hub = "revision" in record.base_model
    return {
        "metadata": f"base_model: {name}\n" if on_the_hub else "",
        "start": f"- {role}: `{name[1:-1].replace('`', '')}`.\n",
    }


def _labels(labels: Sequence[str]) -> str:
    if not labels:
        return ""
    shown = json.dumps(list(labels[:_SHOWN_LABELS]), ensure_ascii=False)
    which = f"The first {_SHOWN_LABELS} of its" if len(labels) > _SHOWN_LABELS else "Its"
    return f"\n{which} {counted(len(labels), 'label')}:\n\n```json\n{shown}\n```\n"


def _of_pretraining(model: TrainedBert) -> dict[str, str]:
    heads = ", ".join(HEAD_NAMES[head] for head in sorted(model.heads)) or "none"
    usage = _FILL.format(mask=model.tokenizer.vocabulary.specials.mask)
    return {
        "pipeline": "fill-mask",
        "how": "Pre-trained",
        "heads": f"Trained heads: {heads}",
        "usage": usage,
        "labels": "",
    }


def _of_task(settings: HeadSettings, record: Record) -> dict[str, str]:
    how = "Distilled" if record.command == "distill" else "Fine-tuned"
    others = ""
    if settings.layout.sides == 2:
        others += ', "pair": "Another."'
    if settings.spec.label is LabelKind.CHOICE:
        others += ', "choices": ["One ending.", "Another."]'
    training_rows = counted(record.settings["training_rows"], "row")
    heads = f"Task: {settings.task}, learned from {training_rows}"
    if settings.pooling:
        heads += (
            ".\n- `config.json` counts one more layer, which only pools the text for the classifier. "
            "To train this model further, use bertsmith"
        )
    return {
        "pipeline": settings.spec.pipeline,
        "how": "Given a head on its frozen layers, which only bertsmith runs," if settings.frozen else how,
        "heads": heads,
        "labels": _labels(settings.labels),
        "usage": _PREDICT.format(others=others),
    }
