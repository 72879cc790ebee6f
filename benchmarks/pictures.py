"""Draws the README's pictures: its table of speeds, the scores against BERT-Tiny, the students, and `explain`.

python benchmarks/pictures.py
"""

import re
import shutil
from pathlib import Path

from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright

import bertsmith

CHECKOUT = Path(__file__).parents[1]
COLOURS = ("#2a5bd7", "#7f9be3", "#c5d1f0")


def first_table(page: str) -> list[list[str]]:
    """The cells of a page's first table, without their markup and the rule under the header."""
    table = re.search(r"(^\|.*\n)+", page.replace("`", "").replace("*", ""), re.MULTILINE)[0]
    header, _, *rows = ([cell.strip() for cell in line[1:-1].split("|")] for line in table.splitlines())
    return [header, *rows]


def speed_chart(readme: str, path: Path) -> None:
    (_, *processors), *rows = first_table(readme)
    jobs = [row[0] for row in rows]
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for column, (processor, colour) in enumerate(zip(processors, COLOURS, strict=True), start=1):
        measured = [place for place, row in enumerate(rows) if row[column]]
        places = [place + 0.28 * (column - 2) for place in measured]
        ratios = [float(rows[place][column]) for place in measured]
        axes.bar_label(axes.barh(places, ratios, 0.27, color=colour, label=processor), fmt="%.1f×", padding=4)
    axes.axvline(1, color="#f3a85b", linestyle="--")
    axes.set(xticks=[1], xticklabels=["transformers"], yticks=range(len(jobs)), yticklabels=jobs)
    axes.margins(x=0.1)
    axes.legend(loc="lower right", frameon=False)
    axes.set_title("Speed on two CPU cores, as a multiple of that of transformers", fontsize=11, loc="left")
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=110)


def score_chart(accuracy_page: str, path: Path) -> None:
    """From the page's first table, whose columns are the set, BERT-Tiny and each of our models."""
    rows = {name: cells for name, *cells in first_table(accuracy_page)}
    minutes = [float(cell) for cell in rows["Minutes of training"][1:]]
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.axhline(0, color="grey", linestyle="--", label="BERT-Tiny")
    for name, cells in rows.items():
        if not cells[0].startswith("0."):
            continue
        theirs, *ours = (float(cell.split()[0]) for cell in cells)
        style = {"color": "#1a1a1a", "linewidth": 3, "zorder": 3} if name == "Mean" else {"alpha": 0.6}
        axes.plot(
            minutes, [score - theirs for score in ours], marker="o", label=name.split()[0].rstrip(","), **style
        )
    axes.set(xscale="log", xlabel="Minutes of pre-training on one CPU core", ylabel="Score minus BERT-Tiny's")
    axes.set_xticks(minutes, labels=[f"{value:g}" for value in minutes])
    axes.minorticks_off()
    axes.set_title("From 55 MB of text, fine-tuned beside Google's BERT-Tiny", fontsize=11, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def student_chart(accuracy_page: str, path: Path) -> None:
    """From the table under Distilling, whose rows are a teacher and then each of its students."""
    _, *rows = first_table(accuracy_page.partition("## Distilling")[2])
    markers = {"--speedup": "o", "--student": "^", "--layers": "s"}
    figure = Figure(figsize=(7.5, 3.9), layout="constrained")
    axes = figure.subplots()
    teachers = 0
    for name, *cells in rows:
        if not name.startswith("--"):
            teachers += 1
            axes.plot([], [], color=f"C{teachers - 1}", linewidth=5, label=name.partition(",")[0])
            continue
        method, colour = name.split()[0], f"C{teachers - 1}"
        kept, speedup = float(cells[1].rstrip("%")), float(cells[2].split()[0])
        fill = colour if method == "--speedup" else "white"
        axes.plot(
            speedup, kept, markers[method], markersize=9, color=colour, markerfacecolor=fill, markeredgewidth=1.5
        )
        if "--time" in name:
            axes.annotate(name.split()[-1], (speedup, kept), (-21, -3), textcoords="offset points", fontsize=8)
    for method, marker in markers.items():
        axes.plot([], [], marker, color="grey", markerfacecolor="grey" if marker == "o" else "white", label=method)
    axes.axhline(100, color="grey", linestyle="--", linewidth=1)
    axes.set(
        xlim=(1, axes.get_xlim()[1] + 0.5),
        xlabel="Times as fast as the teacher",
        ylabel="Percent of the teacher's score",
    )
    axes.set_title("Students trained in minutes on two CPU cores, with no labels", fontsize=11, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def screenshot(readme: str, path: Path) -> None:
    ((model, text),) = re.findall(r'^bertsmith explain (\S+) "(.+)"', readme, re.MULTILINE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1040, "height": 800})
        page.set_content(bertsmith.load(model).explain(text))
        page.get_by_title("Layer 3, head 7", exact=True).click()
        page.evaluate("scrollTo(0, 0)")
        top, bottom = (page.locator("h2").nth(n).bounding_box()["y"] for n in (1, 3))
        clip = {"x": 0, "y": top + 2, "width": 1040, "height": bottom - top - 20}
        page.screenshot(path=path, full_page=True, clip=clip)


if __name__ == "__main__":
    page = (CHECKOUT / "README.md").read_text(encoding="utf-8")
    speed_chart(page, CHECKOUT / "docs/speed.png")
    accuracy = (CHECKOUT / "docs/accuracy.md").read_text(encoding="utf-8")
    score_chart(accuracy, CHECKOUT / "docs/scores.png")
    student_chart(accuracy, CHECKOUT / "docs/students.png")
    screenshot(page, CHECKOUT / "docs/explain.png")
