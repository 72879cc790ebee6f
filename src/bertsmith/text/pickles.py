"""Reading the pickles of BERT-pytorch, such as its `WordVocab`, as plain data. Nothing is imported or called.

`torch.load(weights_only=True)` reads neither a module saved before PyTorch 1.6 nor a pickle of protocol 4. Python's
unpickler can be kept from importing, but a few bytes can make it fill the memory or hash a nested tuple for years.
Here each opcode costs one step, and their number is limited.
"""

import io
import pickle
import pickletools
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from bertsmith.errors import InputError
from bertsmith.notes import counted, warn
from bertsmith.text.pipeline import unusable_name
from bertsmith.text.vocabulary import WORD_VOCAB_SPECIALS, Vocabulary, whitespace_vocabulary, without_surrogates

# What a damaged pickle raises, here or in the code that looks into its result.
PICKLE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, OverflowError, EOFError)
_MAX_OPCODES = 25_000_000  # a WordVocab has six for each word
_MAX_STACK = 100_000  # pickle adds items to their container a thousand at a time
_CONTAINERS = {"EMPTY_LIST", "EMPTY_SET", "EMPTY_DICT", "GLOBAL", "STACK_GLOBAL", "REDUCE", "NEWOBJ"}
_CONTAINERS |= {"TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_VALUES = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES"),
}


class Global(NamedTuple):
    """A class or a function that was not imported."""

    module: str
    name: str


@dataclass(eq=False, repr=False)
class Call:
    """A call that was not made, with the state and the items that its result would have received."""

    function: Any
    arguments: Any
    state: Any = None
    items: dict[str, Any] = field(default_factory=dict)


def read_pickle(stream: IO[bytes], max_containers: int = 1_000_000) -> tuple[Any, list[Global]]:
    """Returns the next binary pickle's value and the globals that it names. A persistent id stays as it is."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: list[Any] = []
    named: list[Global] = []
    containers = 0
    for step, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        containers += opcode.name in _CONTAINERS
        if step > _MAX_OPCODES or containers > max_containers or len(stack) + len(marks) > _MAX_STACK:
            raise ValueError("too large")
        match name := opcode.name:
            case _ if name in _VALUES or name in _CONSTANTS:
                stack.append(_CONSTANTS.get(name, argument))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE" if argument in (None, len(memo)):
                memo.append(stack[-1])
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[int(argument or 0)])
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "MARK":
                marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                count = len(stack) - marks.pop() if name == "TUPLE" else int(name[-1])
                stack.append(tuple(_pop(stack, count)))
            case "APPEND" | "SETITEM" | "APPENDS" | "ADDITEMS" | "SETITEMS":
                count = len(stack) - marks.pop() if name.endswith("S") else 1 if name == "APPEND" else 2
                items = _pop(stack, count)
                _add_items(stack[-1], items)
            case "GLOBAL" | "STACK_GLOBAL":
                parts = str(argument).split(" ", 1) if name == "GLOBAL" else _pop(stack, 2)
                if not all(isinstance(part, str) for part in parts):
                    raise TypeError("a global's name is no string")
                named.append(Global(*parts))
                stack.append(named[-1])
            case "REDUCE" | "NEWOBJ":
                stack.append(Call(*_pop(stack, 2)))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case _ if name not in ("PROTO", "FRAME", "BINPERSID", "STOP"):
                raise ValueError(f"the opcode {name}")
    return stack.pop(), named


def items_of(mapping: Any) -> dict[str, Any]:
    """Returns the items of a dict, or of what would have been an OrderedDict."""
    items = mapping.items if isinstance(mapping, Call) else mapping
    if not isinstance(items, dict):
        raise TypeError("no mapping")
    return items


def _pop(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _add_items(container: Any, items: list[Any]) -> None:
    if isinstance(container, list):
        container.extend(items)
        return
    mapping = items_of(container)
    for key, value in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key, str):  # of no use here, and it could be chosen to be slow to hash
            continue
        if key in mapping:  # a long key could be compared with its copy millions of times
            raise ValueError("a repeated key")
        mapping[key] = value


def is_pickle(path: Path) -> bool:
    """Tells by the first byte, with which no UTF-8 text can start."""
    with path.open("rb") as file:
        return file.read(1) == pickle.PROTO


def read_word_vocab(content: bytes, name: str) -> Vocabulary:
    words = _read_words(content, name)
    if tuple(words[: len(WORD_VOCAB_SPECIALS)]) != WORD_VOCAB_SPECIALS:
        raise InputError(
            f"The WordVocab {name} does not start with {', '.join(WORD_VOCAB_SPECIALS)}, as BERT-pytorch's does. "
            "Make it again with `bertsmith bert-vocab`."
        )
    tokens = [
        word if without_surrogates(word).split() == [word] else unusable_name(n) for n, word in enumerate(words)
    ]
    if unusable := [word for word, token in zip(words, tokens, strict=True) if word != token]:
        warn(
            f"The vocabulary {name} has {counted(len(unusable), 'word')} that splitting on spaces never gives, "
            f"such as {unusable[0][:40]!r}. Each keeps its id."
        )
    return whitespace_vocabulary(tokens[len(WORD_VOCAB_SPECIALS) :])


def _read_words(content: bytes, name: str) -> list[str]:
    """Returns the words in order of id."""
    damaged = f"{name} is a damaged pickle. Restore it, or make the vocabulary again with `bertsmith bert-vocab`."
    # A pickle names its class first, so a large one of another kind is refused unread.
    if b"WordVocab" not in content[:1024]:
        raise _foreign_pickle(name)
    try:
        stored, classes = read_pickle(io.BytesIO(content), max_containers=64)
    except PICKLE_ERRORS:
        raise InputError(damaged) from None
    # Tutorials copy the class into modules of their own, so its module may be any.
    if other := next((found for found in classes if found.name not in ("WordVocab", "Counter")), None):
        raise _foreign_pickle(name, repr(".".join(other)[:80]))
    if not isinstance(stored, Call) or getattr(stored.function, "name", None) != "WordVocab":
        raise _foreign_pickle(name)
    state = stored.state if isinstance(stored.state, dict) else {}
    words, ids = state.get("itos"), state.get("stoi")
    if not isinstance(words, list) or not isinstance(ids, dict) or len(words) != len(ids):
        raise InputError(damaged)
    if not all(isinstance(word, str) and ids.get(word) == index for index, word in enumerate(words)):
        raise InputError(damaged)
    return words


def _foreign_pickle(name: str, content: str = "something else") -> InputError:
    return InputError(
        f"{name} is a pickle that holds {content}. As a pickle can run code, only BERT-pytorch's plain WordVocab "
        "is read. Give one of those, or a vocab.txt."
    )
