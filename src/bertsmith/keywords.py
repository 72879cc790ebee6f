"""Messages name options as their reader types them: `--max-length` in a shell, and `max_length=` in Python.

The source writes every message with flags.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

_FLAGS = """
    add-words balance batch-tokens cased device dictionary encoding encoding-errors epochs format heads hidden kind
    label-column labels layers lr masking max-length min-count min-score model objective positions precision
    preset recipe seed sheet steps task text-column time tokens valid vocab vocab-size
"""
_KEYWORDS = {f"--{name}": f"{name.replace('-', '_')}=" for name in _FLAGS.split()} | {
    "-o": "output=",
    "--overwrite": "overwrite=True",
    "--truncate": "truncate=True",
    "--prompt": "prompt=",
    "--document-prompt": "document_prompt=",
    "--negatives": "negatives=",
    "--rerank": "rerank=",
    "--top-k": "top_k=",
    "--prompt-name": "prompt_name=",
    "--dry-run": "dry_run=True",
    "--freeze": "freeze=True",
    "--no-header": "header=False",
    "--pair": 'the key "pair"',
    "--choice": 'the key "choices"',
}
# The values that messages suggest, as in `--format csv`.
_VALUES = {
    "--encoding-errors": "replace",
    "--format": "text csv tsv json jsonl conll",
    "--kind": "wordpiece word char whitespace",
    "--masking": "token word",
    "--precision": "fp32 int8",
    "--preset": "tiny mini small medium base large",
    "--recipe": "fast paper",
    "--task": "classify multilabel regress similarity tag",
}
# What stands in quotes is a shell command or the user's own text, and stays as it is.
_QUOTED = r"`[^`]*`|(?<!\w)'[^']*'(?!\w)"
_FLAG_AND_WORD = re.compile(rf"{_QUOTED}|(?<![^\s(])(?P<flag>--[a-z][a-z-]*|-o)(?![\w=])(?P<word> \w+)?")

_in_a_shell = False  # not a context variable, because worker threads raise errors too


@contextmanager
def speaking_of_flags() -> Iterator[None]:
    global _in_a_shell
    before, _in_a_shell = _in_a_shell, True
    try:
        yield
    finally:
        _in_a_shell = before


def either(in_a_shell: str, in_python: str) -> str:
    """For advice that differs by more than an option's spelling."""
    return in_a_shell if _in_a_shell else in_python


def for_the_reader(message: str) -> str:
    return message if _in_a_shell else with_keywords(message)


def with_keywords(message: str) -> str:
    return _FLAG_AND_WORD.sub(_as_keyword, message)


def _as_keyword(found: re.Match[str]) -> str:
    flag, word = found["flag"], found["word"] or ""
    if flag not in _KEYWORDS:
        return found[0]
    if word.strip() in _VALUES.get(flag, "").split():
        return f'{_KEYWORDS[flag]}"{word.strip()}"'
    return _KEYWORDS[flag] + word
