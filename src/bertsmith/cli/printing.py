"""Results, as JSON or for people."""

import errno
import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from heapq import nsmallest
from pathlib import Path
from typing import Any, TextIO

from rich.cells import cell_len

from bertsmith.files.lines import json_line
from bertsmith.notes import counted, shortened
from bertsmith.results import DryRun, PickedRow, SearchResult, SuspectRow

# A closed pipe, a closed terminal, and a closed pipe on Windows.
_READER_HAS_GONE = (errno.EPIPE, errno.EIO, errno.EINVAL)


@contextmanager
def even_if_unread(stream: TextIO) -> Iterator[None]:
    """Guards printing that is not the command's real work: once the reader has gone, text is discarded."""
    try:
        yield
    except OSError as error:
        if error.errno not in _READER_HAS_GONE:
            raise
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())


_NONE = "(none of these)"
_SHOWN_FIELDS = 8
_SHOWN_SUSPECTS = 20


def print_json(value: Any) -> None:
    # Escapes mean the same in whichever code page a pipe is read.
    is_utf_8 = (sys.stdout.encoding or "utf-8").lower() == "utf-8"
    print(json_line(value) if is_utf_8 else json.dumps(value, default=str))


def print_json_beside(output: Path | None, value: Any) -> None:
    """With a file to write, the work goes on after a reader such as `head` has left."""
    with even_if_unread(sys.stdout) if output else nullcontext():
        print_json(value)


def plain(text: str) -> str:
    """One line, with nothing in it that a terminal would take for a command."""
    return "".join(character if character.isprintable() else " " for character in text)


def print_prediction(given: Mapping[str, Any], result: Mapping[str, Any], all_scores: bool = False) -> None:
    shown = plain(" | ".join(given[side] for side in ("text", "pair") if side in given))
    print(shown if len(shown) <= 200 else f"{shown[:200]}...")
    is_ranked = all_scores and "reason" not in result
    for line in _ranked_lines(result) if is_ranked else _answer_lines(given, result):
        print(f"  {plain(line)}")


def _ranked_lines(result: Mapping[str, Any]) -> list[str]:
    if "labels" in result:
        chosen = result["labels"]
    else:
        is_withheld = result.get("label", result.get("choice")) is None
        chosen = [] if is_withheld else list(result["scores"])[:1]
    lines = [f"{'*' if name in chosen else ' '} {score:6.1%}  {name}" for name, score in result["scores"].items()]
    return lines if chosen else [_NONE, *lines]


def _answer_lines(given: Mapping[str, Any], result: Mapping[str, Any]) -> list[str]:
    match result:
        case {"reason": reason}:
            return [f"(no answer) {reason}"]
        case {"masks": masks, "phrases": phrases}:
            return [_guesses(guesses, "token") for guesses in masks] + [_phrase(phrase) for phrase in phrases]
        case {"log_likelihood": total, "suspects": suspects, "tokens": tokens}:
            outguessed = nsmallest(3, filter(_is_outguessed, tokens), lambda token: token["log_likelihood"])
            heading = f"log-likelihood {total:.2f} over {counted(len(tokens), 'token')}"
            return [heading, *map(_unlikely, outguessed), *map(_typo, suspects)]
        case {"choice": choice, "scores": scores}:
            lines = [
                f"{'*' if n == choice else ' '} {n} {scores[n]:6.1%}  {end}"
                for n, end in enumerate(given["choices"])
            ]
            return [_NONE, *lines] if choice is None else lines
        case {"label": None, "score": score, "scores": scores}:
            return [f"{_NONE} the best is {max(scores, key=scores.get)} {score:.1%}"]
        case {"label": label, "score": score}:
            return [f"{label} {score:.1%}"]
        case {"labels": labels, "scores": scores}:
            return [f"{label} {scores[label]:.1%}" for label in labels] or ["(no label)"]
        case {"entities": entities}:
            lines = [f"{e['label']} {e['score']:.1%}  {e['text']}  [{e['start']}, {e['end']})" for e in entities]
            return lines or ["(no entity)"]
        case {"answer": answer, "score": score}:
            return [f"{'(no answer)' if answer is None else answer} {score:.1%}"]
    return [
        f"{name} {value:.6g}" if isinstance(value, float) else f"{name} {value}" for name, value in result.items()
    ]


def _phrase(phrase: dict[str, Any]) -> str:
    first = phrase["masks"][0] + 1
    last = phrase["masks"][-1] + 1
    return f"masks {first} to {last} together: {_guesses(phrase['guesses'], 'text')}"


def _typo(word: dict[str, Any]) -> str:
    suggestions = ", ".join(guess["token"] for guess in word["suggestions"][:3])
    return f"typo? {word['text']} -> {suggestions}"


def _is_outguessed(token: dict[str, Any]) -> bool:
    return any(
        best["score"] > token["score"] and best["token"] != token["token"] for best in token["suggestions"][:1]
    )


def _unlikely(token: dict[str, Any]) -> str:
    name = token["token"]
    text = token["text"]
    needs_no_text = not text.strip() or name.removeprefix("##").lower() == text.lower()
    quoted = name if needs_no_text else f"{text} as {name}"
    return (
        f"unlikely: {quoted} {_probability(token['score'])}, beside {_guesses(token['suggestions'][:3], 'token')}"
    )


def _guesses(guesses: list[dict[str, Any]], key: str) -> str:
    return "   ".join(f"{guess[key]} {_probability(guess['score'])}" for guess in guesses)


def _probability(score: float) -> str:
    return f"{score:.1%}" if score >= 0.0005 else f"{score:.0e}"


def print_tokens(result: Mapping[str, Any]) -> None:
    rows = {}
    for name in ("tokens", "ids", "segments"):
        rows[name] = [plain(str(cell)) for cell in result[name]]
    widths = [max(map(cell_len, column)) for column in zip(*rows.values(), strict=True)]
    for name, cells in rows.items():
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True))
        print(f"{name:<9}{' '.join(padded)}".rstrip())


def print_info(name: str, info: Mapping[str, Any]) -> None:
    print(
        f"{name}: {info['architecture']}, {info['layers']} layers, width {info['hidden']}, {info['heads']} heads, "
        f"{info['vocab_size']:,} tokens, length {info['max_length']}"
        + (f", task {info['task']}" if info["task"] else "")
    )
    if info.get("labels"):
        print(f"Labels: {plain(', '.join(info['labels']))}")
    total = info["parameters"]
    rows = [(part, size, f"{size / total:6.1%}") for part, size in info["parameters_by_part"].items()]
    rows += [("parameters", total, ""), ("V·H + 12·L·H²", info["rule_of_thumb"], "the rule of thumb")]
    rows += [(head, size, "not counted above") for head, size in info["head_parameters"].items()]
    for label, size, remark in rows:
        print(f"  {label.replace('_', ' '):<20}{size:>14,}  {remark}".rstrip())
    if "kernels" in info:
        print(f"Kernels here: {info['kernels']}")


def print_hits(query: str, result: SearchResult) -> None:
    print(shortened(plain(query), 200))
    if not result["hits"]:
        print(f"  No hits. {result.get('reason', '')}".rstrip())
    for rank, hit in enumerate(result["hits"]):
        opening = "..." if hit["start"] else ""
        # What matched may be anywhere in a passage, so the best one is shown whole.
        passage = shortened(plain(hit["text"]), 300 if rank else 5000)
        place = f"line {hit['line']}" if "line" in hit else f"row {hit['row']}"
        print(f"  {hit['score']:.3f}  {place}  {opening}{passage}")
        for name, value in [*list(hit["fields"].items())[:_SHOWN_FIELDS], ("heading", hit.get("heading"))]:
            if value not in (None, "", {}, []):
                print(f"         {shortened(plain(f'{name}: {value}'), 300)}")


def print_suspects(suspects: list[SuspectRow]) -> None:
    from bertsmith.finetuning.audit import format_label

    for suspect in suspects[:_SHOWN_SUSPECTS]:
        text = " | ".join(filter(None, [suspect["text"], suspect.get("pair")]))
        label = format_label(suspect["label"]) or "nothing"
        print(plain(f"{suspect['score']:.3f}  {suspect['where']}: {shortened(text, 200)}"))
        print(plain(f"       Labelled: {label}. {suspect['reason']}"))
    if len(suspects) > _SHOWN_SUSPECTS:
        print(f"These are the first {_SHOWN_SUSPECTS} of {len(suspects):,}. -o suspects.xlsx writes them all.")


def print_picked(picked: list[PickedRow]) -> None:
    for row in picked:
        print(
            plain(f"row {row['row']}  {shortened(' | '.join(filter(None, [row['text'], row.get('pair')])), 200)}")
        )
        if row["score"] is not None:
            labels = row["label"] if isinstance(row["label"], list) else [row["label"]]
            print(f"  {plain(', '.join(map(str, labels))) or '(no label)'} {row['score']:.1%}")


def print_dry_run(found: DryRun) -> None:
    from bertsmith.report.examples import format_example

    print(f"Task {found['task']}, on {counted(found['rows'], 'row')}.")
    if found["labels"]:
        print(f"{counted(len(found['labels']), 'label')}: {shortened(plain(', '.join(found['labels'])), 600)}")
    for example in found["examples"]:
        print(f"  {plain(format_example(example))}")
    print("Nothing was trained. To train, leave out --dry-run.")


def print_cache(summary: Mapping[str, Any]) -> None:
    def size(totals: Mapping[str, int]) -> str:
        return f"{totals['bytes'] / 1e6:,.1f} MB in {counted(totals['entries'], 'entry')}"

    if removed := summary.get("removed"):
        print(f"Removed {size(removed)}.{' The rest is in use.' if summary['entries'] else ''}")
    if removed and removed["lost"]:
        print(
            f"What was known of the training rows of {counted(removed['lost'], 'model')} is lost, and cannot be "
            "built again. The models still work, but `evaluate` can no longer leave those rows out, and has "
            "to fit its TF-IDF baseline on the scored rows."
        )
    print(f"{summary['folder']} holds {size(summary)}. Its limit is {summary['limit'] / 1e9:g} GB.")
    for kind, totals in summary["kinds"].items():
        print(f"  {kind:<11} {size(totals)}")
