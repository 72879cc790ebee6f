"""The docs' commands run, and their links and names lead somewhere."""

import csv
import re
import shlex
import subprocess
from importlib import import_module
from operator import attrgetter
from pathlib import Path

from support.commands import COMMAND, call
from support.samples import story, write
from support.server import client_of
from support.tasks import rows_for
from support.training import timed_by_weights

CHECKOUT = Path(__file__).parents[1]
PAGES = [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")]
SMALL = {
    "--time 10m": "--steps 10",
    'time="10m"': "steps=10",
    "google-bert/bert-base-chinese": "my-bert",
    "sentence-transformers/all-MiniLM-L6-v2": "my-bert",
    "tickets.csv": "reviews.csv",
    "intents texts.txt": "intents corpus/story.txt",
    "faq.csv": "reviews.csv",
    "texts.txt -o quick": "corpus/story.txt -o quick --steps 2",
}


def blocks(page, language):
    text = (CHECKOUT / page).read_text(encoding="utf-8")
    for large, small in SMALL.items():
        text = text.replace(large, small)
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL))


def commands(page):
    return [shlex.split(line) for line in re.findall(r"^bertsmith (.*)", blocks(page, "sh"), re.MULTILINE)]


def test_the_readmes_commands_lead_from_raw_text_to_a_served_classifier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "corpus/story.txt", "\n\n".join(story(30)))
    with Path("reviews.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *(row.values() for row in rows_for("classify", 24))])
    assert commands("README.zh.md") == commands("README.md")
    for command in commands("README.md"):
        if command[0] != "serve":
            with timed_by_weights():
                assert (done := call(*command)).code == 0, done.err
            continue
        with subprocess.Popen(
            [*COMMAND, *command, "--port", "0"], stderr=subprocess.PIPE, encoding="utf-8"
        ) as server:
            try:
                address = next(found[0] for line in server.stderr if (found := re.search(r"http://[\d.:]+", line)))
                with client_of(address) as client:
                    (answer,) = client.post("/predict", json={"inputs": "The owl hunts mice in the barn."}).json()
            finally:
                server.terminate()
    assert answer["label"] == "鸟" and Path("page.html").exists()
    # The second finds the first one's runs finished.
    for page in ("README.md", "README.zh.md"):
        exec(blocks(page, "python"), names := {})
        assert names["classifier"].info()["labels"] == ["beast", "鸟"]


def test_every_command_and_option_is_in_the_manual():
    user_pages = [page for page in PAGES if page.parent.name == "docs" and page.name != "architecture.md"]
    manual = "".join(page.read_text("utf-8") for page in user_pages)
    words = set(re.findall(r"[\w-]+", manual))
    names = re.findall(r"^  ([a-z][\w-]+)  ", call("--help").out, re.MULTILINE)
    assert {"finetune", "bert-vocab"} <= set(names)
    for name in names:
        options = set(re.findall(r"(?<![\w-])--[a-z][\w-]*", call(name, "--help").out))
        assert "--help" in options
        assert {name, *options} - words == set(), name


def test_the_install_page_pins_the_pytorch_that_the_package_allows():
    (ceiling,) = re.findall(r'"torch(<[\d.]+)"', (CHECKOUT / "docs/installing.md").read_text("utf-8"))
    assert re.search(rf'"torch>=[\d.]+,{ceiling}"', (CHECKOUT / "pyproject.toml").read_text("utf-8"))


def test_the_names_in_the_map_of_the_paper_exist():
    rows = re.findall(r"\| `(\S+)\.py` \| (.+) \|$", (CHECKOUT / "docs/paper.md").read_text("utf-8"), re.MULTILINE)
    assert len(rows) > 20
    for file, names in rows:
        attrgetter(*re.findall(r"`(.+?)`", names))(import_module(f"bertsmith.{file.replace('/', '.')}"))


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]

    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / (file or page.name)
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {file}#{anchor}"


def test_every_script_that_a_page_names_exists():
    for page in PAGES:
        for script in re.findall(r"\b(?:benchmarks|scripts)/\w+\.py", page.read_text(encoding="utf-8")):
            assert (CHECKOUT / script).exists(), f"{page.name}: {script}"
