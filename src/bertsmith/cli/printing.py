"""Results, as JSON or for people."""

import json
from typing import Any

from rich.cells import cell_len

# Legal inside a JSON string, but many readers of JSON Lines would end the line there.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_METRIC_NOTES = {
    "mlm_loss": "nats for each masked word; lower is better",
    "unigram_loss": "the loss of word frequency alone",
    "context_gain": "nats that context saves on a hidden word",
    "nsp_accuracy": "chance is 0.5",
}


def print_json(value: Any) -> None:
    print(json.dumps(value, ensure_ascii=False).translate(_LINE_BREAKS))


def plain(text: str) -> str:
    """One line, with nothing in it that a terminal would take for a command."""
    return "".join(character if character.isprintable() else " " for character in text)


def print_metrics(metrics: dict[str, float]) -> None:
    for name, value in metrics.items():
        print(f"  {name:<13}{value:8.4f}  {_METRIC_NOTES.get(name, '')}".rstrip())


def print_prediction(given: dict[str, str], result: dict[str, Any]) -> None:
    shown = plain(" | ".join(given.values()))
    print(shown if len(shown) <= 200 else f"{shown[:200]}...")
    if "label" in result:
        print(f"  {result['label']} {result['score']:.1%}")
    for guesses in result.get("masks", []):
        print("  " + "   ".join(f"{plain(guess['token'])} {guess['score']:.1%}" for guess in guesses))


def print_tokens(result: dict[str, Any]) -> None:
    rows = {name: [plain(str(cell)) for cell in result[name]] for name in ("tokens", "ids", "segments")}
    widths = [max(map(cell_len, column)) for column in zip(*rows.values(), strict=True)]
    for name, cells in rows.items():
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True))
        print(f"{name:<9}{' '.join(padded)}".rstrip())


def print_info(name: str, info: dict[str, Any]) -> None:
    print(
        f"{name}: {info['layers']} layers, width {info['hidden']}, {info['heads']} heads, "
        f"{info['vocab_size']:,} tokens, length {info['max_length']}"
        + (f", task {info['task']}" if info["task"] else "")
    )
    total = info["parameters"]
    rows = [(part, size, f"{size / total:6.1%}") for part, size in info["parameters_by_part"].items()]
    rows += [("parameters", total, ""), ("V·H + 12·L·H²", info["rule_of_thumb"], "the rule of thumb")]
    rows += [(head, size, "not counted above") for head, size in info["head_parameters"].items()]
    for label, size, remark in rows:
        print(f"  {label.replace('_', ' '):<20}{size:>14,}  {remark}".rstrip())
