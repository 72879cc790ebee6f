"""How often each piece of advice that a verdict could give is right.

    python benchmarks/advice.py DATA RESULTS [SET...]

It trains the runs of each named set, with one seed, and appends them to the file RESULTS. Then it prints, for all
the runs there, how often each advice applied and how often it helped: following it raised the test score so far
that the earlier score lies outside the later one's 95% interval. A verdict gives only advice that helps nine
times in ten.

All the sets make 63 fine-tuning runs, on 250 to 4,000 rows, and 15 pre-training runs, of 50,000 to 800,000 tokens.
"""

import json
import tempfile
from collections import defaultdict
from pathlib import Path
from random import Random

from common import MINILM, TINY, argument_parser, read_lines, read_rows

import bertsmith
from bertsmith.tasks.metrics import metric

METRICS = {
    "banking77": "macro_f1",
    "trec": "macro_f1",
    "sst2": "macro_f1",
    "cola": "macro_f1",
    "goemotions": "macro_f1",
    "stsb": "rmse",
    "wnut17": "f1",
}
CORPORA = {
    "enwiki": "enwiki/train",
    "biomed": "biomed_unlabelled/chemprot_training_abstracts.tsv",
    "zhwiki": "zhwiki/wiki_00",
    "zh_news": "zh_news/cnews.val.txt.gz",
    "zh_novels": "zh_novels/西游记.txt",
}
# The model, the rows, and the budget in steps.
RUNS = [
    *((TINY, rows, None) for rows in (250, 1000, 4000)),
    *((TINY, 4000, steps) for steps in (30, 100, 300)),
    (TINY, 1000, 30),
    *((MINILM, rows, None) for rows in (250, 1000)),
]
TOKENS = (50_000, 200_000, 800_000)
TEST_ROWS = 1500


def read_conll(path: Path) -> list[dict]:
    rows = [{"tokens": [], "tags": []}]
    for line in read_lines(path):
        if not line.strip():
            rows.append({"tokens": [], "tags": []})
            continue
        token, tag = line.split("\t")
        rows[-1]["tokens"].append(token)
        rows[-1]["tags"].append(tag.strip())
    return [row for row in rows if row["tokens"]]


def shuffled_rows(data: Path, name: str, split: str) -> list[dict]:
    is_train = split == "train"
    if name == "cola":
        cells = [line.split("\t") for line in read_lines(data / name / ("train.tsv" if is_train else "dev.tsv"))]
        rows = [{"text": text, "label": label} for _, label, _, text in cells]
    elif name == "goemotions":
        cells = [line.split("\t") for line in read_lines(data / name / ("train.tsv.gz" if is_train else "dev.tsv"))]
        rows = [{"text": text, "labels": labels.split(",")} for text, labels, _ in cells]
    elif name == "stsb":
        cells = [line.split("\t") for line in read_lines(data / name / f"sts-{split}.csv")]
        rows = [{"text": row[5], "pair": row[6], "label": float(row[4])} for row in cells]
    elif name == "wnut17":
        rows = read_conll(data / name / ("wnut17train.conll" if is_train else "emerging.dev.conll"))
    else:
        rows = read_rows(data, name, split)
    Random(0).shuffle(rows)
    return rows


def evaluate(model: bertsmith.Model, name: str, **test) -> dict:
    report = model.evaluate(**test)
    return {
        "run": model.run,
        "metric": name,
        "score": report["metrics"][name],
        "interval": report["intervals"][name],
    }


def finetune(data: Path, name: str, folder: Path):
    train, test = shuffled_rows(data, name, "train"), shuffled_rows(data, name, "test")[:TEST_ROWS]
    if METRICS[name] == "macro_f1":  # a model cannot be scored on a label that it has never met
        key = "labels" if name == "goemotions" else "label"
        names = (lambda row: set(row[key])) if key == "labels" else (lambda row: {row[key]})
        known = set().union(*map(names, train[: RUNS[0][1]]))
        train, test = ([row for row in rows if names(row) <= known] for rows in (train, test))
    task = "regress" if name == "stsb" else None
    for start, rows, steps in RUNS:
        model = bertsmith.finetune(
            rows=train[:rows], output=folder, model=start, task=task, steps=steps, overwrite=True
        )
        history = [json.loads(line) for line in read_lines(folder / "metrics.jsonl")]
        curve = [row[METRICS[name]] for row in history if METRICS[name] in row and not row.get("saved")]
        yield {"key": [name, start, rows, steps], "curve": curve} | evaluate(model, METRICS[name], rows=test)


def pretrain(data: Path, name: str, folder: Path):
    """Every run has the first one's vocabulary, so that their losses can be compared."""
    path = data / CORPORA[name]
    path = min(path.rglob("wiki_*")) if path.is_dir() else path
    texts = [json.loads(line)["text"] if name == "zhwiki" else line.split("\t")[-1] for line in read_lines(path)]
    texts = [text[:5000] for text in texts if len(text) > 100 and not text.startswith("<doc")][:2000]
    test, train = texts[: len(texts) // 10], texts[len(texts) // 10 :]
    vocab = None
    for tokens in TOKENS:
        model = bertsmith.pretrain(texts=train, output=folder / str(tokens), tokens=tokens, vocab=vocab)
        vocab = folder / str(TOKENS[0])
        yield {"key": [name, tokens]} | evaluate(model, "mlm_loss", texts=test)


def beats(name: str, value: float, interval: list[float], other: float) -> bool:
    return metric(name).gain(value, other) > 0 and not interval[0] <= other <= interval[1]


def cases(results: dict[tuple, dict]):
    """Each advice that could apply to a run, and the key of the run that follows it."""
    for key, result in results.items():
        run, name = result["run"], result["metric"]
        if name == "mlm_loss":
            if run["epochs"] < 1:
                yield "pretrain, under one epoch: four times the budget", key, (key[0], 4 * key[1])
            continue
        data, start, rows, steps = key
        value, interval = run["metrics"][name], run["intervals"][name]
        baselines = [run["lexical"][name], run["baseline"]["metrics"][name]]
        is_behind = not all(beats(name, value, interval, baseline) for baseline in baselines)
        if start == TINY and not steps:
            yield "four times the rows", key, (data, start, 4 * rows, None)
            yield "a larger model", key, (data, MINILM, rows, None)
            if is_behind:
                yield "not better than the baselines: four times the rows", key, (data, start, 4 * rows, None)
                yield "not better than the baselines: a larger model", key, (data, MINILM, rows, None)
        if steps:
            default = (data, start, rows, None)
            for fraction in (1 / 4, 1 / 10):
                if run["epochs"] <= fraction * results[default]["run"]["epochs"]:
                    yield f"at most {fraction:g} of the default budget: the default", key, default
            curve = result["curve"]
            if len(curve) > 1:
                noise = (interval[1] - interval[0]) / 4
                rises = all(metric(name).gain(curve[-1], early) > noise for early in curve[: 2 * len(curve) // 3])
                yield f"the curve {'rises' if rises else 'is level'}: the default budget", key, default


def main() -> None:
    parser = argument_parser(__doc__, "data")
    parser.add_argument("results", type=Path)
    parser.add_argument("sets", nargs="*", help=", ".join([*METRICS, *CORPORA]))
    arguments = parser.parse_args()
    for name in arguments.sets:
        with tempfile.TemporaryDirectory() as folder, arguments.results.open("a", encoding="utf-8") as file:
            for result in (finetune if name in METRICS else pretrain)(arguments.data, name, Path(folder, "model")):
                print(json.dumps(result), file=file, flush=True)

    results = {tuple(result["key"]): result for result in map(json.loads, read_lines(arguments.results))}
    outcomes = defaultdict(list)
    for advice, key, followed in cases(results):
        if after := results.get(followed):
            helped = beats(after["metric"], after["score"], after["interval"], results[key]["score"])
            outcomes[advice].append((key[0], helped))
    for advice, outcome in sorted(outcomes.items()):
        misses = [name for name, helped in outcome if not helped]
        print(f"{advice}: helped {len(outcome) - len(misses)} of {len(outcome)}; not on {', '.join(misses) or '-'}")


if __name__ == "__main__":
    main()
