"""Everything that a program may rely on, as lines of `public_api.json`. Running this file adds the new ones."""

import inspect
import json
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
import typer
from fastapi.testclient import TestClient

import bertsmith
from bertsmith.cli.bert_pytorch_commands import bert_parser, bert_vocab_parser
from bertsmith.cli.main import app
from bertsmith.serve.app import create_app
from bertsmith.training.loop import Trainer
from support.beir import habits_folder
from support.commands import call, flags
from support.samples import SPECK, story, write
from support.tasks import QUICK, TASKS, as_input, rows_for

SNAPSHOT = Path(__file__).with_name("public_api.json")
# Under these, the keys are the user's labels.
LABELLED = ("scores", "labels", "confusion")


def parameters(name, function):
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = "" if parameter.kind == parameter.KEYWORD_ONLY else f"{place}: "
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({where}{parameter.name}{default})"


def python_names():
    yield "InputError"
    for name in set(bertsmith.__all__) - {"InputError"}:
        value = getattr(bertsmith, name)
        # These two come from `load`.
        yield from [name] if name in ("Model", "Tokenizer") else parameters(name, value)
    for owner, members in {
        bertsmith.Model: [name for name in vars(bertsmith.Model) if name[0] != "_"],
        bertsmith.Tokenizer: ["load", "encode", "decode", "tokenize", "vocab"],
        bertsmith.Bert: ["forward"],
    }.items():
        for member in members:
            name, value = f"{owner.__name__}.{member}", getattr(owner, member)
            yield from parameters(name, value) if callable(value) else [name]


def options():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"bertsmith {name}"
        for option in command.params:
            default = "" if option.default in (None, False) else f" = {option.default}"
            yield from (f"bertsmith {name} {flag}{default}" for flag in option.opts + option.secondary_opts)
    for parser in (bert_parser(), bert_vocab_parser()):
        yield from (f"{parser.prog} {flag}" for flag in parser._option_string_actions)


def keys(where, value):
    for item in value if isinstance(value, list) else ():
        yield from keys(where, item)
    for key, item in value.items() if isinstance(value, dict) else ():
        yield f"{where} .{key}"
        yield from keys(f"{where} .{key}", None if key in LABELLED else item)


def interrupted_run(rows, output, model):
    step = Trainer.step

    def step_once(trainer):
        if trainer.progress.steps:
            raise KeyboardInterrupt
        step(trainer)

    with patch.object(Trainer, "step", step_once), pytest.raises(KeyboardInterrupt):
        bertsmith.finetune(rows=rows, output=output, model=model, epochs=3)
    return bertsmith.load(output).run


def printed_keys(folder, trained, tuned):
    corpus, text = write(folder / "corpus.txt", "\n\n".join(story(3))), "The owl [MASK] [MASK] in the owl owl."
    pretrain = ["pretrain", corpus, "-o", folder / "model", "--steps", 1, *flags(SPECK)]
    beir = habits_folder(folder / "beir")
    commands = {
        "vocab": ["vocab", corpus, "-o", folder / "vocab"],
        "tokenize": ["tokenize", trained, text],
        "pretrain": pretrain,
        "pretrain --prepare-only": [*pretrain, "--prepare-only"],
        "pretrain --model": ["pretrain", corpus, "-o", folder / "adapted", "--model", trained, "--steps", 1],
        "evaluate fill": ["evaluate", trained, corpus],
        "convert": ["convert", Path(__file__).parent / "store" / "google_checkpoint", "-o", folder / "converted"],
        "embed": ["embed", trained, text],
        "search": ["search", trained, corpus, text],
        "evaluate BEIR": ["evaluate", tuned("similarity"), beir],
        "finetune BEIR": ["finetune", beir, "-o", folder / "encoder", "--model", trained, "--steps", 1],
        "info": ["info", trained],
        "predict --choice": ["predict", tuned("similarity"), text, "--choice", "owl", "--choice", "cat"],
        "distill": ["distill", tuned("classify"), corpus, "-o", folder / "student", "--steps", 1],
        **{
            f"predict {t}": ["predict", trained, text, "--pair", text, "--task", t]
            for t in ("fill", "next", "likelihood")
        },
    }
    with patch("bertsmith.tasks.pretrained.likelihood._SUSPICION", 0):  # so that so small a model has suspects
        for name, command in commands.items():
            yield from keys(name, call(*command, "--json").json)
    yield from keys("Model.rerank", bertsmith.load(tuned("similarity")).rerank(text, [text]))
    clashing = [*rows_for("classify", 20), *({"text": "owl", "label": label} for label in ("鸟", "beast"))]
    yield from keys("audit", bertsmith.audit(rows=clashing, model=trained))
    yield from keys(
        "finetune classify", bertsmith.finetune(rows=clashing, output=folder / "few", model=trained).run
    )
    yield from keys("finetune classify", interrupted_run(clashing, folder / "stopped", trained))
    for task in TASKS:
        model, rows = bertsmith.load(tuned(task), precision="fp32"), rows_for(task, 12)
        yield from keys(f"finetune {task}", model.run)
        yield from keys(f"evaluate {task}", model.evaluate(rows=rows))
        yield from keys(f"predict {task}", model.predict(map(as_input, rows)))


def routes(tuned):
    with TestClient(create_app(bertsmith.load(tuned("similarity"), precision="fp32"), None)) as client:
        described = client.get("/openapi.json").json()
        yield from (f"{verb.upper()} {path}" for path, verbs in described["paths"].items() for verb in verbs)
        for name, schema in described["components"]["schemas"].items():
            yield from (f"body {name} .{field}" for field in schema.get("properties", ()) if "Error" not in name)
        yield from keys("GET /info", client.get("/info").json())
        for name, path, body in (
            ("POST /rerank", "/rerank", {"query": "owl", "texts": ["cat"], "return_text": True}),
            ("POST /v1/embeddings", "/v1/embeddings", {"input": "owl"}),
            ("error", "/predict", {}),
            ("error under /v1", "/v1/embeddings", {}),
        ):
            yield from keys(name, client.post(path, json=body).json())


def surface(folder, trained, tuned):
    return {*python_names(), *options(), *printed_keys(folder, trained, tuned), *routes(tuned)}


def test_nothing_public_has_gone_and_nothing_is_new_by_accident(tmp_path, trained, tuned):
    now, promised = surface(tmp_path, trained, tuned), set(json.loads(SNAPSHOT.read_text(encoding="utf-8")))
    assert not promised - now, "programs rely on these"
    assert not now - promised, f"to promise these for good, run python tests/{Path(__file__).name}"


if __name__ == "__main__":
    with TemporaryDirectory() as name:
        scratch, shape = Path(name), SPECK | {"layers": 2, "hidden": 64, "heads": 1}
        bertsmith.pretrain(texts=story(240), output=scratch / "start", steps=500, **shape)
        for task in TASKS:
            bertsmith.finetune(
                rows=rows_for(task, 300),
                output=scratch / task,
                model=scratch / "start",
                task=task,
                epochs=4,
                **QUICK,
            )
        earlier = json.loads(SNAPSHOT.read_text(encoding="utf-8"))
        lines = sorted(surface(scratch, scratch / "start", scratch.joinpath).union(earlier))
    SNAPSHOT.write_text(json.dumps(lines, indent=0) + "\n", encoding="utf-8")
