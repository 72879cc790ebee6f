"""Fine-tuning with `transformers`' Trainer, set up as in its example scripts."""

import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers as hf
from scipy import stats
from seqeval import metrics as by_entity
from sklearn import metrics

from bertsmith.labels import BIO, Dataset, Entity, tag_set, tags_of

# Learning rate, batch size and length, as in the commands that the scripts' READMEs give.
_RUN_GLUE, _RUN_NER = (2e-5, 32, 128), (5e-5, 8, 512)
_IGNORED = -100


def label_names(data: Dataset) -> list[str]:
    labels = [example.label for example in data.examples]
    if data.task == "tag":
        return tag_set(sorted({entity.label for label in labels for entity in label.entities}), BIO)
    if data.task == "multilabel":
        return sorted({name for label in labels for name in label})
    return sorted(set(labels)) if data.task == "classify" else ["value"]


def _words_and_tags(text: str, annotation: Any) -> tuple[list[str], list[str]]:
    starts = list(annotation.word_starts)
    words = [text[start:end].strip(" ") for start, end in zip(starts, [*starts[1:], len(text)], strict=True)]
    entities = [
        Entity(starts.index(start), sum(word < end for word in starts), label)
        for start, end, label in annotation.entities
    ]
    return words, tags_of(entities, len(words), BIO)


def features(data: Dataset, tokenizer: Any, names: Sequence[str], max_length: int) -> list[dict[str, Any]]:
    rows = []
    for texts, label in data.examples:
        if data.task == "tag":
            words, tags = _words_and_tags(texts[0], label)
            row = tokenizer(words, is_split_into_words=True, truncation=True, max_length=max_length)
            word_ids = row.word_ids()
            target: Any = [
                _IGNORED if word in (None, before) else names.index(tags[word])
                for before, word in zip([None, *word_ids], word_ids, strict=False)
            ]
        else:
            row = tokenizer(*texts, truncation=True, max_length=max_length)
            multi_hot = [float(name in label) for name in names] if data.task == "multilabel" else None
            target = names.index(label) if data.task == "classify" else multi_hot or label
        rows.append({**row, "labels": target})
    return rows


def trainer_for(
    model: str, data: Dataset, max_length: int, attention: str = "sdpa", **arguments: Any
) -> hf.Trainer:
    hf.logging.set_verbosity_error()
    hf.set_seed(0)
    tokenizer, names = hf.AutoTokenizer.from_pretrained(model), label_names(data)
    options: dict[str, Any] = {"num_labels": len(names), "attn_implementation": attention}
    if data.task == "multilabel":
        options["problem_type"] = "multi_label_classification"
    tags = data.task == "tag"
    kind = hf.AutoModelForTokenClassification if tags else hf.AutoModelForSequenceClassification
    quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
    trainer = hf.Trainer(
        kind.from_pretrained(model, **options),
        hf.TrainingArguments(
            tempfile.gettempdir(), dataloader_pin_memory=torch.cuda.is_available(), **quiet, **arguments
        ),
        data_collator=(hf.DataCollatorForTokenClassification if tags else hf.DataCollatorWithPadding)(tokenizer),
        train_dataset=features(data, tokenizer, names, max_length),
        processing_class=tokenizer,
    )
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def score_trainer(model: str, train: Dataset, test: Dataset, epochs: float) -> dict[str, float]:
    lr, rows, length = _RUN_NER if train.task == "tag" else _RUN_GLUE
    trainer = trainer_for(
        model, train, length, learning_rate=lr, per_device_train_batch_size=rows, num_train_epochs=epochs
    )
    trainer.train()
    names = label_names(train)
    logits, truths, _ = trainer.predict(features(test, trainer.processing_class, names, length))
    return _figures(train.task, logits, truths, names)


def _figures(task: str, logits: np.ndarray, truths: np.ndarray, names: Sequence[str]) -> dict[str, float]:
    if task == "regress":
        return {
            "pearson": stats.pearsonr(logits[:, 0], truths)[0],
            "spearman": stats.spearmanr(logits[:, 0], truths)[0],
        }
    if task == "multilabel":
        return {
            f"{mean}_f1": metrics.f1_score(truths, logits > 0, average=mean, zero_division=0)
            for mean in ("micro", "macro")
        }
    predictions = logits.argmax(-1)
    if task == "classify":
        macro_f1 = metrics.f1_score(truths, predictions, average="macro")
        return {"accuracy": metrics.accuracy_score(truths, predictions), "macro_f1": macro_f1}
    true, predicted = (
        [[names[tag] for tag in row[truth != _IGNORED]] for row, truth in zip(rows, truths, strict=True)]
        for rows in (truths, predictions)
    )
    return {"f1": float(by_entity.f1_score(true, predicted))}


@torch.inference_mode()
def score_first_pieces(name: str, sentences: list[dict[str, list[str]]]) -> dict[str, float]:
    """A tagger as `run_ner.py` scores it: each word gets the likeliest tag of its first piece."""
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForTokenClassification.from_pretrained(name).eval()
    by_length = sorted(sentences, key=lambda sentence: len(" ".join(sentence["tokens"])))
    predictions = []
    for start in range(0, len(by_length), 32):
        words = [sentence["tokens"] for sentence in by_length[start : start + 32]]
        batch = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
        for row, best in enumerate(model(**batch).logits.argmax(-1).tolist()):
            pieces = [batch.word_to_tokens(row, word) for word in range(len(words[row]))]
            predictions.append([model.config.id2label[best[own.start]] if own else "O" for own in pieces])
    return {"f1": by_entity.f1_score([sentence["ner_tags"] for sentence in by_length], predictions)}
