"""The model card."""

from pathlib import Path

from bertsmith.files.atomic import write_text
from bertsmith.store.folder import HEAD_NAMES, TrainedBert
from bertsmith.store.record import Record

_CARD = """\
---
library_name: transformers
pipeline_tag: fill-mask
tags: [bert, bertsmith]
---

# A BERT of {config.num_hidden_layers} layers and width {config.hidden_size}

Pre-trained with bertsmith for {run[steps]:,} steps, on {run[tokens]:,} tokens. {state}

- Vocabulary: {words:,} tokens, {casing}.
- Trained heads: {heads}.
- Trained positions: {positions}. bertsmith reads a longer text in windows. Elsewhere, cut it to this length.

| Metric | Value |
|---|---|
{metrics}

`bertsmith.json` has the settings, and `metrics.jsonl` has the curves.

```python
from transformers import pipeline

pipeline("fill-mask", model="path/to/this/folder")("A text with a [MASK] in it.")
```
"""


def write_card(folder: Path, model: TrainedBert, record: Record) -> None:
    card = _CARD.format(
        config=model.network.config,
        run=record.run,
        state="The run finished." if record.finished else "**The run has not finished.**",
        words=len(model.tokenizer),
        casing="uncased" if model.tokenizer.vocabulary.lowercase else "cased",
        heads=", ".join(HEAD_NAMES[head] for head in sorted(model.heads)) or "none",
        positions=model.positions,
        metrics="\n".join(f"| {name} | {value:.4f} |" for name, value in record.run["metrics"].items()),
    )
    write_text(folder / "README.md", card)
