"""The tutorial's code runs and prints what the page shows, and its quotations are from the source."""

import re
import shlex
import shutil
from itertools import pairwise
from pathlib import Path

import pytest

import bertsmith
from support.commands import call

CHECKOUT = Path(__file__).parents[1]
DOCS = CHECKOUT / "docs"
DECIMAL = re.compile(r"-?\d+\.\d+")


def code_blocks(page="tutorial.md"):
    """The language and the text of each, and the output that is shown under it."""
    text = (DOCS / page).read_text("utf-8")
    return re.findall(r"^```(python|sh)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", text, re.MULTILINE | re.DOTALL)


def is_quotation(code):
    return code.startswith("# src/")


def test_both_languages_have_the_same_code_and_output():
    assert code_blocks("tutorial.zh.md") == code_blocks()


def test_the_quoted_lines_are_in_the_source():
    quotations = [code for _, code, _ in code_blocks() if is_quotation(code)]
    assert quotations
    for quotation in quotations:
        heading, *lines = (line.strip() for line in quotation.splitlines())
        source_lines = (CHECKOUT / heading.removeprefix("# ")).read_text("utf-8").splitlines()
        source = "\n".join(line.strip() for line in source_lines)
        for passage in "\n".join(lines).split("\n...\n"):
            assert f"\n{passage}\n" in source, f"docs/tutorial.md and tutorial.zh.md quote {heading}:\n{passage}"


def test_the_code_prints_what_the_page_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code, shown in code_blocks():
        if language != "python" or is_quotation(code):
            continue
        exec(code, names)
        printed = capsys.readouterr().out
        assert DECIMAL.sub("#", printed) == DECIMAL.sub("#", shown)
        # Rounding differs between processors, and training magnifies it.
        expected = [float(number) for number in DECIMAL.findall(shown)]
        assert [float(number) for number in DECIMAL.findall(printed)] == pytest.approx(expected, abs=0.15), printed
    assert Path("pair.html").exists()


@pytest.mark.parametrize(
    "size", ["--layers 2 --hidden 128 --heads 2 --steps 2000", pytest.param("", id="full", marks=pytest.mark.slow)]
)
def test_the_dialogue_is_learned_by_heart(tmp_path, monkeypatch, size):
    page, lines = (DOCS / "tutorial.md").read_text("utf-8"), (DOCS / "dialogue.txt").read_text("utf-8").splitlines()
    assert re.findall(r"^> (.*?)\\?$", page, re.MULTILINE) == lines
    shutil.copytree(DOCS, tmp_path / "docs")
    monkeypatch.chdir(tmp_path)
    pretrain, *commands, explain = re.findall(r"^bertsmith (.*)", page, re.MULTILINE)
    assert call(*shlex.split(f"{pretrain} {size}")).code == 0
    *_, fill, true_pair, false_pair = (call(*shlex.split(command), "--json").json for command in commands)
    assert (fill["masks"][0][0]["token"], true_pair["label"], false_pair["label"]) == ("rye", "next", "random")
    assert call(*shlex.split(explain)).code == 0

    model = bertsmith.load("dialogue")
    words = [(line, word) for line in lines for word in re.finditer(r"\w+", line)]
    filled = model.predict(f"{line[: word.start()]}[MASK]{line[word.end() :]}" for line, word in words)
    assert [result["masks"][0][0]["token"] for result in filled] == [word[0].lower() for _, word in words]

    def called_next(pairs):
        return sum(model.predict({"text": first, "pair": second})["label"] == "next" for first, second in pairs)

    # Rounding differs between processors, and with it the odd verdict.
    assert called_next(pairwise(lines)) >= 7
    assert called_next((a, b) for i, a in enumerate(lines[:-1]) for j, b in enumerate(lines) if abs(i - j) > 1) <= 3
