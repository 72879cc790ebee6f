"""The README's two pictures: a chart of its table of ratios, and a screenshot of its `explain` command's page.

python benchmarks/pictures.py
"""

import re
import shutil
from pathlib import Path

from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright

import bertsmith

CHECKOUT = Path(__file__).parents[1]


def chart(readme: str, path: Path) -> None:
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
    chart(page, CHECKOUT / "docs/speed.png")
    screenshot(page, CHECKOUT / "docs/explain.png")
