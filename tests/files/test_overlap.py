"""No command writes over what it reads."""

import os
import shutil
from pathlib import Path

import pytest
import typer

import bertsmith
from bertsmith import InputError
from bertsmith.cli.main import app
from support.beir import write_beir
from support.commands import call
from support.outside import needs_posix_files
from support.samples import SPECK, story, write

TABLE = "text,label\n" + "the owl hunts mice,bird\nthe cat drinks milk,beast\n" * 5
SPECK_FLAGS = "--layers 1 --hidden 32 --steps 1"
OVER = "would write over"
NEXT_TIME = "read as data next time"

# For each command, lines that must be refused. `out` holds a model, and `out/bertsmith-unfinished` another.
REFUSED = {
    "vocab": {"words/vocab.txt -o words": OVER, "words --format text -o words": OVER},
    "bert-vocab": {"-c words/vocab.txt -o words": OVER},
    "pretrain": {
        f"out/README.md -o out --overwrite {SPECK_FLAGS}": OVER,
        f"texts --valid out/README.md -o out --overwrite {SPECK_FLAGS}": OVER,
        f"texts --dictionary out/vocab.txt -o out --overwrite {SPECK_FLAGS}": OVER,
        f"texts --vocab out/bertsmith-unfinished/vocab.txt -o out --overwrite {SPECK_FLAGS}": OVER,
        "texts --model out/bertsmith-unfinished -o out --overwrite --steps 1": OVER,
    },
    "bert": {"-c out/README.md -v words -o out --overwrite": OVER},
    "finetune": {
        "out/metrics.jsonl --model CLASSIFIER -o out --overwrite": OVER,
        "tables/a.csv --valid out/metrics.jsonl --model CLASSIFIER -o out --overwrite": OVER,
        "tables/a.csv --model out/bertsmith-unfinished -o out --overwrite": OVER,
    },
    "distill": {
        "CLASSIFIER out/README.md -o out --overwrite": OVER,
        "out/bertsmith-unfinished texts -o out --overwrite": OVER,
        "out texts -o out --overwrite": "not the teacher's",
    },
    "demo": {"-o texts --overwrite": "did not write"},
    "convert": {
        "google -o google": "did not write",
        "google --vocab out/bertsmith-unfinished/vocab.txt -o out": OVER,
    },
    "export": {"out -o out": "holds a model"},
    "audit": {
        "tables --model out -o tables/a.csv": OVER,
        "tables/a.csv tables/b.csv --model out -o tables/b.csv": OVER,
        "tables --model out -o tables/new.csv": NEXT_TIME,
    },
    "evaluate": {
        "CLASSIFIER tables/a.csv -o tables/a.csv": OVER,
        "CLASSIFIER tables -o tables/new.csv": NEXT_TIME,
    },
    "pick": {"out tables/a.csv -o tables/a.csv": OVER, "out texts -o texts/new.csv": NEXT_TIME},
    "predict": {
        "CLASSIFIER --input tables/a.csv -o texts/../tables/a.csv": OVER,
        "CLASSIFIER --input texts -o texts/a.txt": OVER,
        "CLASSIFIER --input texts/*.txt -o texts/b.txt": OVER,
        "CLASSIFIER --input texts -o texts/new.csv": NEXT_TIME,
        "CLASSIFIER --input tables.zip -o tables.zip": "",
        "out owl -o out/config.json": "a model's own",
    },
    "embed": {
        "out --input lines.npy --format text -o lines.npy": OVER,
        "out --input texts -o texts/a.npy": NEXT_TIME,
    },
    "explain": {"out owl -o out/report.html": "a model's own"},
    "search": {
        "out tables owl -o tables/a.csv": OVER,
        "out tables/*.csv owl -o tables/b.csv": OVER,
        "out texts --input tables/a.csv -o tables/a.csv": OVER,
        "out beir owl -o beir/corpus.jsonl": OVER,
        "out beir owl -o beir/qrels/test.tsv": OVER,
        "out beir/qrels/test.tsv owl -o beir/queries.jsonl": OVER,
        "out tables owl -o tables/new.csv": NEXT_TIME,
        "out beir owl -o beir/qrels/new.tsv": NEXT_TIME,
        "out tables/*.csv owl -o tables/new.csv": NEXT_TIME,
        "out **/a.csv owl -o texts/a.csv": NEXT_TIME,
    },
}


@pytest.fixture
def work(tmp_path, monkeypatch, trained):
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b"):
        write(Path("tables", f"{name}.csv"), TABLE)
        write(Path("texts", f"{name}.txt"), story(1)[0])
    write(Path("lines.npy"), "the owl\n")
    shutil.make_archive("tables", "zip", "tables", "a.csv")
    write_beir(Path("beir"), {"d": "owl"}, {"q": "owl"}, test={"q": {"d": 1}})
    shutil.copytree(Path(__file__).parents[1] / "conversion" / "google_checkpoint", "google")
    bertsmith.train_vocab("texts", "words", kind="char")
    shutil.copytree(trained, "out")
    record = shutil.copytree(trained, Path("out/bertsmith-unfinished")) / "bertsmith.json"
    write(record, record.read_text().replace('"finished": true', '"finished": false'))


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(arguments, message):
    before = contents()
    outcome = call(*arguments)
    assert outcome.code == 2 and message in outcome.err, outcome.err
    assert contents() == before


def test_every_command_that_writes_is_covered():
    commands = typer.main.get_command(app).commands
    writing = {name for name, command in commands.items() if any("-o" in param.opts for param in command.params)}
    parsing_their_own = {name for name, command in commands.items() if not command.params}
    assert writing | parsing_their_own == REFUSED.keys()


@pytest.mark.parametrize(("command", "line"), [(command, line) for command in REFUSED for line in REFUSED[command]])
def test_an_output_that_is_an_input_is_refused(work, tuned, command, line):
    arguments = [tuned("classify") if word == "CLASSIFIER" else word for word in line.split()]
    assert_refused([command, *arguments], REFUSED[command][line])


def test_the_python_functions_refuse_an_output_that_is_an_input(work):
    before = contents()
    unfinished = bertsmith.load("out/bertsmith-unfinished")
    for write_over in (
        lambda: bertsmith.train_vocab("words/vocab.txt", "words"),
        lambda: bertsmith.pretrain("out/README.md", "out", overwrite=True, steps=1, **SPECK),
        lambda: bertsmith.finetune("tables/a.csv", "out", model=unfinished, overwrite=True, steps=1),
        lambda: bertsmith.audit("tables", model="out", output="tables/a.csv"),
    ):
        with pytest.raises(InputError, match=OVER):
            write_over()
    assert contents() == before


@needs_posix_files
@pytest.mark.parametrize(
    ("link", "target", "line", "message"),
    [
        ("link.csv", "tables/a.csv", "search out tables owl -o link.csv", OVER),
        ("link.csv", "tables/a.csv", "search out link.csv owl -o tables/a.csv", OVER),
        ("texts/more", "tables", "search out texts owl -o tables/new.csv", NEXT_TIME),
        ("link.csv", "tables/new.csv", "search out tables owl -o link.csv", NEXT_TIME),
        ("link.txt", "words/vocab.txt", "vocab link.txt -o words", OVER),
        ("out/special_tokens_map.json", "empty.json", "predict out [MASK] -o empty.json", OVER),
        ("words/bertsmith-unfinished", "out", f"pretrain texts -o words --overwrite {SPECK_FLAGS}", "is a link"),
    ],
)
def test_an_overlap_through_a_link_is_refused(work, link, target, line, message):
    write(Path("empty.json"), "{}")
    Path(link).unlink(missing_ok=True)
    Path(link).symlink_to(Path(target).absolute())
    assert_refused(line.split(), message)


@needs_posix_files
def test_a_save_does_not_follow_a_linked_staging_folder(work):
    Path("words/.bertsmith.saving").symlink_to(Path("tables").absolute())
    assert call("vocab", "texts", "-o", "words").code == 0
    assert sorted(os.listdir("tables")) == ["a.csv", "b.csv"]  # noqa: PTH208


def test_a_finished_model_under_the_name_of_an_unfinished_run_is_left_alone(work, trained):
    shutil.copytree(trained, "words/bertsmith-unfinished")
    assert_refused(f"pretrain texts -o words --overwrite {SPECK_FLAGS}".split(), "other than an unfinished run")


@pytest.mark.parametrize(
    "line",
    [
        "search out tables/a.csv owl -o tables/b.csv",
        "search out tables/*.csv owl -o tables/hits.jsonl",
        "search out tables/*.csv owl -o tables/inner/hits.csv",
        "vocab texts -o texts/words",  # a folder of ours is never read as data
        "vocab words/notes.txt -o words",
        f"pretrain texts --vocab words/vocab.txt -o words --overwrite {SPECK_FLAGS}",
    ],
)
def test_an_output_beside_its_input_can_be_written_repeatedly(work, line):
    Path("tables/inner").mkdir()
    write(Path("words/notes.txt"), story(1)[0])
    for _ in range(2):
        outcome = call(*line.split())
        assert outcome.code == 0, outcome.err
