"""SetFit at its defaults, for `few_labels.py`. It runs in an environment of its own, which has `setfit`.

python benchmarks/setfit_peer.py MODEL TRAIN.json TEST.json SEED
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments


def main(model_name: str, train_file: str, test_file: str, seed: str) -> None:
    train, test = (json.loads(Path(name).read_text("utf-8")) for name in (train_file, test_file))
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        model = SetFitModel.from_pretrained(model_name)
        arguments = TrainingArguments(output_dir=folder, seed=int(seed), report_to="none")
        Trainer(model=model, args=arguments, train_dataset=Dataset.from_list(train)).train()
        model.save_pretrained(folder)
        seconds = time.perf_counter() - started
    guesses = model.predict([row["text"] for row in test])
    right = sum(str(guess) == row["label"] for guess, row in zip(guesses, test, strict=True))
    print(json.dumps({"setfit": right / len(test), "setfit_seconds": seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
