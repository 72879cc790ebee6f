"""What a user would write for each of our commands, with the usual library.

    python benchmarks/baselines/peers.py PEER MODEL FILE OUTPUT

Each peer loads a model, and returns the function that does the work on rows. It imports only what it needs, since
its whole process is timed.
"""

import csv
import json
import sys
from pathlib import Path

BATCH = 64
QUERIES = ["Do statins cause breast cancer?", "vitamin D and depression", "What is in a healthy breakfast?"]


def read(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            return list(csv.DictReader(file))
        return [{"text": line.rstrip("\n")} for line in file if line.strip()]


def column(rows, name="text") -> list[str]:
    return [row[name] for row in rows]


def has_bf16() -> bool:
    import torch

    return torch.cpu._is_avx512_bf16_supported()


def dtype() -> str:
    return "bfloat16" if has_bf16() else "float32"


def vocab(model):
    from tokenizers import BertWordPieceTokenizer

    def work(rows, output):
        tokenizer = BertWordPieceTokenizer()
        tokenizer.train_from_iterator(column(rows), vocab_size=8000, show_progress=False)
        tokenizer.save(str(output))

    return work


def tokenize(model):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return lambda rows, _: [
        {"tokens": row.tokens, "ids": row.ids, "segments": row.type_ids, "offsets": row.offsets}
        for row in tokenizer.encode_batch(column(rows))
    ]


def _train(network, tokenizer, examples, collator, output, **arguments):
    """One epoch on nine tenths of the examples, and a score on the rest."""
    from transformers import Trainer, TrainingArguments

    settings = {"num_train_epochs": 1, "save_strategy": "no", "report_to": "none", "optim": "adamw_torch_fused"}
    arguments = TrainingArguments(output, bf16=has_bf16(), use_cpu=True, **settings, **arguments)
    train = [example for row, example in enumerate(examples) if row % 10]
    trainer = Trainer(network, arguments, collator, train, examples[::10], processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    return [trainer.evaluate()]


def pretrain(model):
    from transformers import AutoConfig, AutoTokenizer, BertForMaskedLM, DataCollatorForLanguageModeling

    tokenizer = AutoTokenizer.from_pretrained(model)
    network = BertForMaskedLM(AutoConfig.from_pretrained(model))

    def work(rows, output):
        ids = [token for row in tokenizer(column(rows)).input_ids for token in row]
        examples = [{"input_ids": ids[start : start + 128]} for start in range(0, len(ids) - 128, 128)]
        collator = DataCollatorForLanguageModeling(tokenizer)
        return _train(network, tokenizer, examples, collator, output, per_device_train_batch_size=16)

    return work


def finetune(model):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)

    def work(rows, output):
        numbers = {name: number for number, name in enumerate(sorted(set(column(rows, "label"))))}
        network = AutoModelForSequenceClassification.from_pretrained(model, num_labels=len(numbers))
        encoded = zip(tokenizer(column(rows)).input_ids, column(rows, "label"), strict=True)
        examples = [{"input_ids": ids, "labels": numbers[label]} for ids, label in encoded]
        batches = {"per_device_train_batch_size": 32, "per_device_eval_batch_size": BATCH}
        return _train(
            network, tokenizer, examples, None, output, train_sampling_strategy="group_by_length", **batches
        )

    return work


def _pipeline(task, model, **options):
    """BERT-Tiny's layers are so small that fp32 is the faster, unless the whole vocabulary is scored."""
    from transformers import pipeline

    answer = pipeline(task, model, batch_size=BATCH, **options)
    return lambda rows, _: answer(sorted(column(rows), key=len))  # sorted, so that a batch has little padding


def classify(model):
    return _pipeline("text-classification", model, top_k=None)


def tag(model):
    return _pipeline("token-classification", model, aggregation_strategy="simple")


def fill(model):
    return _pipeline("fill-mask", model, dtype=dtype())


def evaluate(model):
    from sklearn.metrics import classification_report

    predict = _pipeline("text-classification", model)

    def work(rows, output):
        rows = sorted(rows, key=lambda row: len(row["text"]))
        predicted = column(predict(rows, output), "label")
        return [classification_report(column(rows, "label"), predicted, output_dict=True, zero_division=0)]

    return work


def _encoder(model):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(model, model_kwargs={"dtype": dtype()})


def embed(model):
    import numpy as np

    encoder = _encoder(model)
    return lambda rows, output: np.save(output, encoder.encode(column(rows), batch_size=BATCH))


def search(model):
    from sentence_transformers.util import semantic_search

    encoder = _encoder(model)
    return lambda rows, _: semantic_search(encoder.encode(QUERIES), encoder.encode(column(rows), batch_size=8))


def rerank(model):
    from sentence_transformers import CrossEncoder

    encoder = CrossEncoder(model, model_kwargs={"dtype": dtype()})
    return lambda rows, _: encoder.rank(QUERIES[0], column(rows), batch_size=8)


def audit(model):
    import numpy as np
    from cleanlab.filter import find_label_issues
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    encoder = _encoder(model)

    def work(rows, output):
        vectors = encoder.encode(column(rows), batch_size=BATCH)
        _, labels = np.unique(column(rows, "label"), return_inverse=True)
        probabilities = cross_val_predict(LogisticRegression(C=10), vectors, labels, cv=5, method="predict_proba")
        return find_label_issues(
            labels, probabilities, return_indices_ranked_by="self_confidence", n_jobs=1
        ).tolist()

    return work


def info(model):
    from transformers import AutoModel

    network = AutoModel.from_pretrained(model)
    return lambda *_: [str(network), network.num_parameters()]


def explain(model):
    import torch
    from bertviz import head_view
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModel.from_pretrained(model, attn_implementation="eager")

    @torch.inference_mode()
    def work(rows, output):
        inputs = tokenizer(rows[0]["text"], return_tensors="pt")
        page = head_view(
            network(**inputs, output_attentions=True).attentions, inputs.tokens(), html_action="return"
        )
        output.write_text(page.data, encoding="utf-8")

    return work


def export(model):
    """As optimum does it: the tracing exporter, which is the faster of PyTorch's two, and then a check."""
    import onnxruntime
    import torch
    from transformers import AutoModel, AutoTokenizer

    class Encoder(torch.nn.Module):
        def forward(self, *tensors):
            return self.network(**dict(zip(names, tensors, strict=True))).last_hidden_state

    names = ["input_ids", "attention_mask", "token_type_ids"]
    axes = {name: {0: "batch", 1: "length"} for name in names}
    tokenizer, encoder = AutoTokenizer.from_pretrained(model), Encoder().eval()
    encoder.network = AutoModel.from_pretrained(model, attn_implementation="eager")

    def work(rows, output):
        tokenizer.save_pretrained(output)
        inputs = tokenizer(QUERIES, padding=True, return_tensors="pt")
        sample, path = tuple(inputs[name] for name in names), output / "model.onnx"
        torch.onnx.export(encoder, sample, path, input_names=names, dynamic_axes=axes, dynamo=False)
        (result,) = onnxruntime.InferenceSession(path).run(None, {name: inputs[name].numpy() for name in names})
        assert torch.allclose(torch.from_numpy(result), encoder(*sample), atol=1e-3)

    return work


if __name__ == "__main__":
    peer, model, file, output = sys.argv[1:]
    for result in globals()[peer](model)(read(Path(file)), Path(output)) or ():
        print(json.dumps(result, default=float))
