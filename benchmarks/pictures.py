"""The README's pictures: charts of its ratios and of the scores beside BERT-Tiny, and its `explain` command's page.

python benchmarks/pictures.py
"""

import re
import shutil
from pathlib import Path

from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright

import bertsmith

CHECKOUT = Path(__file__).parents[1]


def speed_chart(readme: str, path: Path) -> None:
    rows = re.findall(r"^\| (.+) \| (\d\.\d) \| (\d\.\d) \|$", readme.replace("`", ""), re.MULTILINE)
    jobs, on_xeon, on_zen = zip(*rows, strict=True)
    figure = Figure(figsize=(7.5, 3), layout="constrained")
    axes = figure.subplots()
    series = (("Xeon with AMX", on_xeon, -0.18, "#2a5bd7"), ("AMD Zen 4", on_zen, 0.22, "#b9c8ee"))
    for label, ratios, shift, colour in series:
        places = [row + shift for row in range(len(jobs))]
        bars = axes.barh(places, list(map(float, ratios)), 0.38, color=colour, label=label)
        axes.bar_label(bars, fmt="%.1f×", padding=4)
    axes.axvline(1, color="#f3a85b", linestyle="--")
    axes.set(xticks=[1], xticklabels=["transformers"], yticks=range(len(jobs)), yticklabels=jobs)
    axes.margins(x=0.1)
    axes.legend(loc="lower right", frameon=False)
    axes.set_title("Speed on two CPU cores, as a multiple of that of transformers", fontsize=11, loc="left")
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=110)


def score_chart(recipe_figures: str, path: Path) -> None:
    """From the page's first table, whose columns are the set, BERT-Tiny and each of our models."""
    table = re.search(r"(^\|.*\n)+", recipe_figures.replace("`", "").replace("*", ""), re.MULTILINE)[0]
    rows = {name.strip(): cells for name, *cells in (line.strip("|").split("|") for line in table.splitlines())}
    minutes = [float(cell) for cell in rows["Minutes of training"][1:]]
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.axhline(0, color="grey", linestyle="--", label="BERT-Tiny")
    for name, cells in rows.items():
        if not cells[0].strip().startswith("0."):
            continue
        theirs, *ours = (float(cell.split()[0]) for cell in cells)
        style = {"color": "#1a1a1a", "linewidth": 3, "zorder": 3} if name == "Mean" else {"alpha": 0.6}
        axes.plot(minutes, [score - theirs for score in ours], marker="o", label=name.split(",")[0], **style)
    axes.set(xscale="log", xlabel="Minutes of pre-training on one CPU core", ylabel="Score minus BERT-Tiny's")
    axes.set_xticks(minutes, labels=[f"{value:g}" for value in minutes])
    axes.minorticks_off()
    axes.set_title("From 55 MB of text, fine-tuned beside Google's BERT-Tiny", fontsize=11, loc="left")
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
    score_chart((CHECKOUT / "docs/figures-recipe.md").read_text(encoding="utf-8"), CHECKOUT / "docs/scores.png")
    screenshot(page, CHECKOUT / "docs/explain.png")
