"""The names that a release's manual has shown, as lines of `public_api.json`. Programs rely on them.

With `PROMISE=1` set, the test first adds the names that the manual shows now.
"""

import inspect
import json
import os
import re
from pathlib import Path
from unittest.mock import patch

import typer
from fastapi.testclient import TestClient

import bertsmith
from bertsmith.cli.bert_pytorch import bert_parser, bert_vocab_parser
from bertsmith.cli.main import app
from bertsmith.serve.app import create_app
from support.beir import habits_folder, random_texts
from support.commands import call, flags
from support.samples import SPECK, story, write
from support.tasks import TASKS, as_input, rows_for

ROOT = Path(__file__).parents[1]
PROMISED = ROOT / "tests" / "public_api.json"
# Under these, the keys are the user's labels.
LABELLED = ("scores", "labels", "confusion")

# Each function below yields pairs: a line, and the word that the manual must show for the line to be promised.


def parameters(name, function):
    yield name, name.rpartition(".")[2]
    given = [parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"]
    for place, parameter in enumerate(given):
        where = "" if parameter.kind == parameter.KEYWORD_ONLY else f"{place}: "
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({where}{parameter.name}{default})", parameter.name


def python_names():
    for name in bertsmith.__all__:
        is_called = name not in ("InputError", "Model", "Tokenizer")
        yield from parameters(name, getattr(bertsmith, name)) if is_called else [(name, name)]
    for owner, members in {
        bertsmith.Model: [name for name in vars(bertsmith.Model) if name[0] != "_"],
        bertsmith.Tokenizer: ["load", "encode", "decode", "tokenize", "vocab"],
        bertsmith.Bert: ["forward"],
    }.items():
        for member in members:
            name, value = f"{owner.__name__}.{member}", getattr(owner, member)
            yield from parameters(name, value) if callable(value) else [(name, member)]


def options():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"bertsmith {name}", name
        for option in command.params:
            default = "" if option.default in (None, False) else f" = {option.default}"
            names = [flag for flag in option.opts + option.secondary_opts if flag.startswith("-")]
            yield from ((f"bertsmith {name} {flag}{default}", flag) for flag in names)
    for parser in (bert_parser(), bert_vocab_parser()):
        yield from ((f"{parser.prog} {flag}", flag) for flag in parser._option_string_actions)


def keys(where, value):
    for item in value if isinstance(value, list) else ():
        yield from keys(where, item)
    for key, item in value.items() if isinstance(value, dict) else ():
        yield f"{where} .{key}", key
        yield from keys(f"{where} .{key}", None if key in LABELLED else item)


def printed_keys(folder, trained, tuned):
    text = "The owl [MASK] [MASK] in the owl owl."
    corpus = write(folder / "corpus.txt", "\n\n".join(story(3)))
    valid = write(folder / "valid.txt", "\n".join(random_texts(40)))
    unlabelled = write(
        folder / "texts.txt", "".join(f"{row['text']}\n" for row in rows_for("classify", 60, seed=2))
    )
    pretrain = ["pretrain", corpus, "--steps", 1, "--valid", valid]
    beir = habits_folder(folder / "beir")
    commands = {
        "vocab": ["vocab", corpus, "-o", folder / "vocab"],
        "tokenize": ["tokenize", trained, text],
        "pretrain": [*pretrain, "-o", folder / "model", *flags(SPECK)],
        "pretrain --prepare-only": [*pretrain, "-o", folder / "model", "--prepare-only"],
        "pretrain --model": [*pretrain, "-o", folder / "adapted", "--model", trained],
        "evaluate fill": ["evaluate", trained, valid],
        "convert": ["convert", ROOT / "tests" / "conversion" / "google_checkpoint", "-o", folder / "converted"],
        "embed": ["embed", trained, text],
        "search": ["search", trained, corpus, text],
        "evaluate BEIR": ["evaluate", tuned("similarity"), beir],
        "finetune BEIR": ["finetune", beir, "-o", folder / "encoder", "--model", trained, "--steps", 1],
        "info": ["info", trained],
        "predict --choice": ["predict", tuned("similarity"), text, "--choice", "owl", "--choice", "cat"],
        "distill": ["distill", tuned("classify"), unlabelled, "-o", folder / "student", "--steps", 1],
        "predict fill": ["predict", trained, text],
        "predict next": ["predict", trained, text, "--pair", text, "--task", "next"],
        "predict likelihood": ["predict", trained, text, "--pair", text, "--task", "likelihood"],
    }
    with patch("bertsmith.tasks.pretrained._SUSPECT_GAP", 0):  # so that so small a model has suspects
        for name, command in commands.items():
            yield from keys(name, call(*command, "--json").json)
    yield from keys("pick", call("pick", tuned("classify"), unlabelled, "--rows", 1, "--json").json)
    compared = bertsmith.load(tuned("classify")).evaluate(
        rows=rows_for("classify", 9, 2), against=tuned("classify")
    )
    yield from keys("evaluate --against", {key: compared[key] for key in ("against", "difference", "changed")})
    yield from keys("Model.rerank", bertsmith.load(tuned("similarity")).rerank(text, [text]))
    clashing = [*rows_for("classify", 20), *({"text": "owl", "label": label} for label in ("鸟", "beast"))]
    yield from keys("audit", bertsmith.audit(rows=clashing, model=trained))
    few_rows = bertsmith.finetune(rows=clashing, output=folder / "few", model=trained)
    yield from keys("finetune classify", few_rows.run)
    for task in TASKS:
        model, rows = bertsmith.load(tuned(task), precision="fp32"), rows_for(task, 12, seed=2)
        yield from keys(f"finetune {task}", model.run)
        yield from keys(f"evaluate {task}", model.evaluate(rows=rows))
        yield from keys(f"predict {task}", model.predict(map(as_input, rows)))


def routes(tuned):
    with TestClient(create_app(bertsmith.load(tuned("similarity"), precision="fp32"), None)) as client:
        described = client.get("/openapi.json").json()
        for path, verbs in described["paths"].items():
            for verb, route in verbs.items():
                yield f"{verb.upper()} {path}", path
                for schema in re.findall(r"schemas/(\w+)", str(route.get("requestBody"))):
                    fields = described["components"]["schemas"][schema].get("properties", ())
                    yield from keys(f"{verb.upper()} {path} body", dict.fromkeys(fields))
        yield from keys("GET /info", client.get("/info").json())
        for name, path, body in (
            ("POST /rerank", "/rerank", {"query": "owl", "texts": ["cat"], "return_text": True}),
            ("POST /v1/embeddings", "/v1/embeddings", {"input": "owl"}),
            ("error", "/predict", {}),
            ("error under /v1", "/v1/embeddings", {}),
        ):
            yield from keys(name, client.post(path, json=body).json())


def words_of_the_manual():
    """Those that are set as code. An option also stands for its keyword."""
    pages = {*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")} - {ROOT / "docs" / "architecture.md"}
    code = [part for page in pages for _, part in re.findall(r"(`+)(.+?)\1", page.read_text("utf-8"), re.DOTALL)]
    words = set(re.findall(r"(?<!\w)/[\w/]*|[\w-]+", " ".join(code)))
    return words | {word[2:].replace("-", "_") for word in words if word.startswith("--")}


def test_every_name_that_a_manual_has_shown_is_still_there(tmp_path, trained, tuned):
    now = dict([*python_names(), *options(), *printed_keys(tmp_path, trained, tuned), *routes(tuned)])
    promised = set(json.loads(PROMISED.read_text(encoding="utf-8")))
    if os.environ.get("PROMISE"):
        shown = words_of_the_manual()
        promised |= {line for line, word in now.items() if shown.issuperset([word, *re.findall(r" \.(\w+)", line)])}
        write(PROMISED, json.dumps(sorted(promised), indent=0) + "\n")
    gone = sorted(promised - now.keys())
    assert not gone, "Programs rely on these:\n" + "\n".join(gone)
