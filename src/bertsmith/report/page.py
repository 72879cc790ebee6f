"""Filling a template. Whatever goes into one is escaped, so markup in a user's text stays text."""

from functools import cache
from html import escape
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from bertsmith.report.verdict import number
from bertsmith.text.vocabulary import without_surrogates


class Page(str):
    """A whole HTML file. In a notebook it shows inline."""

    def _repr_html_(self) -> str:
        # The frame keeps the page's styles and script apart from the notebook's.
        style = "width: 100%; height: 48rem; border: 1px solid #8886; resize: vertical"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(self)}"></iframe>'

    def __repr__(self) -> str:
        return f"<bertsmith page of {len(self):,} characters>"


def _percent(probability: float) -> str:
    return f"{probability:.1%}" if probability >= 0.0005 else "<0.1%"


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("bertsmith.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"number": number, "percent": _percent}
    return templates


def render(template: str, content: dict[str, Any]) -> Page:
    return Page(without_surrogates(_templates().get_template(template).render(content)))
