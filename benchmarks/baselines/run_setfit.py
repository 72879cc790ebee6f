"""SetFit at its defaults, for `finetune_few_shot.py`. It runs in an environment of its own, which has `setfit`.

python benchmarks/baselines/run_setfit.py MODEL TRAIN.json TEST.json SEED
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments


def train_setfit(model_name: str, rows: list[dict[str, str]], seed: int, **options: int) -> SetFitModel:
    with tempfile.TemporaryDirectory() as folder:
        model = SetFitModel.from_pretrained(model_name)
        arguments = TrainingArguments(output_dir=folder, seed=seed, report_to="none", **options)
        Trainer(model=model, args=arguments, train_dataset=Dataset.from_list(rows)).train()
        model.save_pretrained(folder)
    return model


def main(model_name: str, train_file: str, test_file: str, seed: str) -> None:
    train, test = (json.loads(Path(name).read_text("utf-8")) for name in (train_file, test_file))
    train_setfit(model_name, train, 0, max_steps=1)  # so that no import is timed
    started = time.process_time()
    model = train_setfit(model_name, train, int(seed))
    seconds = time.process_time() - started
    predictions = model.predict([row["text"] for row in test])
    right = sum(str(prediction) == row["label"] for prediction, row in zip(predictions, test, strict=True))
    print(json.dumps({"setfit": right / len(test), "setfit_seconds": seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
