"""Writes a new folder of what users store, with whichever bertsmith Python finds: `write.py format-N [NAME...]`.

With names, it writes only those models, so name the ones that they start from too. Beside the models and data:

- `commands.json` has each model's function and keywords. Paths are relative to the folder.
- `answers.json` has, for each model, calls of `Model`'s methods and what they gave.
"""

import csv
import json
import pickle
import shutil
import sys
from contextlib import chdir, nullcontext
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import bertsmith
from support.families import random_model
from support.samples import HABITS, PLACES, SPECK, story, write
from support.tasks import ANIMALS, QUICK, rows_for, sentence
from support.tokenizer_kinds import backend_of, save_tokenizer
from support.training import interrupted_after, timed_by_weights

PHONE = "+1(555)010-4477"
OWL, CAT = sentence("owl", "barn"), sentence("cat", "field")
PUNCTUATED = [
    "The owl joins Acme Inc. in the barn.",
    'The hen\'s "half-day" (at Acme Inc.), in the field: 7.25!',
    f"The cat joins {PHONE} in the valley.",
]
CHINESE = ["猫在北京。", "狗在上海2008年。", "北京的猫，上海的狗！"]
RARE_WORDS = ["joins", "calls", "Acme", "half", "day", "at", "北", "京", "上", "海"]
LONG = " ".join([OWL, CAT] * 4)  # more than one window


def write_data():
    others = "\n".join([*PUNCTUATED[:2], "The cat calls 0 1 2 3 4 5 6 7 8 9 + (barn).", *CHINESE])
    write(Path("data/corpus.txt"), "\n\n".join([*story(8), others, others]) + "\n")

    # Only the words of the training rows have their embeddings in a checkpoint, so a few rows have their own.
    rows = [list(row.values()) for row in rows_for("classify", 60)]
    for row, word in zip(rows, RARE_WORDS, strict=False):
        row[0] += f" {word}"
    with Path("data/rows.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("review", "kind"), *rows])

    tagged = [f"The/O {who}/B-WHO joins/O Acme/B-FIRM Inc./I-FIRM" for who in ANIMALS]
    tagged += [f"The/O {who}/B-WHO {HABITS[who][0]}/O half-day/O {HABITS[who][1]}/O" for who in ANIMALS]
    tagged = [f"{start} in/O the/O {place}/B-WHERE ./O" for start in tagged for place in PLACES[:4]]
    tagged.append(f"The/O cat/B-WHO joins/O {PHONE}/B-FIRM ./O")
    write(Path("data/words.conll"), as_columns(tagged))

    cities = ("北/B-LOC 京/E-LOC", "上/B-LOC 海/E-LOC")
    years = ("", *(" ".join(f"{digit}/O" for digit in f"200{last}年") for last in range(5)))
    tagged = [f"{who}/S-WHO 在/O {city} {year} 。/O" for who in "猫狗" for city in cities for year in years]
    write(Path("data/characters.bmes"), as_columns(tagged))

    triples = [(f"the {who} in the {place}", " ".join(HABITS[who]), place) for who in ANIMALS for place in PLACES]
    lines = ["\t".join(row) + "\n" for row in [("query", "positive", "negative"), *triples]]
    write(Path("data/triples.tsv"), "".join(lines))


def as_columns(sentences):
    return "\n".join("".join(f"{word.replace('/', ' ')}\n" for word in line.split()) for line in sentences)


def write_random_roberta():
    backend = backend_of("bytes")
    shape = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 16}
    tokens = {"vocab_size": backend.get_vocab_size(), "pad_token_id": 1, "max_position_embeddings": 66}
    random_model("roberta", "ForMaskedLM", **shape, **tokens).save_pretrained("data/roberta")
    save_tokenizer(Path("data/roberta"), backend)


def commands_and_calls():
    """For each model: its function, the keywords, and the calls to record."""

    def finetune(calls, **keywords):
        return "finetune", QUICK | {"model": "pretrained", "steps": 12} | keywords, calls

    def predictions(*inputs):
        return [("predict", [given]) for given in inputs]

    texts = [*predictions(OWL, CAT, LONG), ("embed", [OWL])]
    pair = predictions({"text": OWL, "pair": CAT})
    vectors = [("embed", [OWL]), ("embed", [LONG]), *pair]
    ranking = [("rerank", ["the owl in the barn", ["barn", "hunts mice", "lays eggs"]])]
    filling = [*predictions("The owl hunts [MASK] in the barn."), ("embed", [OWL])]
    question = predictions({"text": "The beast is in?", "pair": CAT}, {"text": "The beast is in?", "pair": OWL})
    choices = predictions({"text": "The owl", "choices": ["barn", "hunts mice"]})
    shape = SPECK | {"layers": 2, "hidden": 8}
    pairs = [row | {"pair": PLACES[number % 2]} for number, row in enumerate(rows_for("classify", 40))]
    tagging = {"steps": 150, "lr": 0.01}

    table = {
        "pretrained": ("pretrain", shape | {"corpus": "data/corpus.txt", "steps": 60, "lr": 0.01}, filling),
        "classifier": finetune(texts, data="data/rows.csv"),
        "few-rows": finetune(texts, data="data/rows.csv", steps=None),
        "frozen": finetune(texts, data="data/rows.csv", freeze=True),
        "pairs": finetune(pair, rows=pairs[:30], valid=pairs[30:]),
        "multilabel": finetune(texts, rows=rows_for("multilabel", 30)),
        "regressor": finetune(texts, rows=rows_for("regress", 30)),
        "choice": finetune(choices, rows=rows_for("choice", 30)),
        "word-tagger": finetune(predictions(OWL, LONG, *PUNCTUATED), data="data/words.conll", **tagging),
        "character-tagger": finetune(predictions(*CHINESE), data="data/characters.bmes", **tagging),
        "qa": finetune(question, rows=rows_for("qa", 30), **tagging),
        "encoder": finetune(vectors, rows=rows_for("similarity", 30), task="similarity"),
        "search": finetune(vectors, data="data/triples.tsv"),
        "reranker": finetune(ranking, data="data/triples.tsv", task="classify"),
        "roberta": finetune(texts, data="data/rows.csv", model="data/roberta"),
        "student": ("distill", QUICK | {"teacher": "classifier", "data": "data/rows.csv", "steps": 12}, texts),
        "pruned": (
            "distill",
            QUICK | {"teacher": "classifier", "data": "data/rows.csv", "steps": 24, "speedup": 2},
            texts,
        ),
    }
    unfinished = ("pretrained", "classifier", "few-rows", "pairs", "word-tagger", "search", "student")
    return table | {f"unfinished-{name}": table[name] for name in unfinished}


def as_json(answer):
    return answer.tolist() if hasattr(answer, "tolist") else answer


def write_models(names):
    commands, answers = {}, {}
    for name, (function, keywords, calls) in commands_and_calls().items():
        if names and name not in names:
            continue
        if name == "roberta":
            write_random_roberta()
        with interrupted_after(7) if name.startswith("unfinished") else nullcontext(), timed_by_weights():
            getattr(bertsmith, function)(output=name, **keywords)
        shutil.rmtree(Path(name, "tensorboard"), ignore_errors=True)  # its files name the machine
        model = bertsmith.load(name, precision="fp32")
        commands[name] = function, keywords
        answers[name] = [(method, given, as_json(getattr(model, method)(*given))) for method, given in calls]
        if name in ("classifier", "word-tagger", "student"):
            Path(f"{name}.pickle").write_bytes(pickle.dumps(model))
    for name, content in {"commands": commands, "answers": answers}.items():
        write(Path(f"{name}.json"), json.dumps(content, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    folder = Path(__file__).parent / sys.argv[1]
    folder.mkdir()  # never over an earlier one
    with chdir(folder):
        write_data()
        write_models(sys.argv[2:])
