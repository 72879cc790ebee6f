"""Reading a pickle as plain data. Where it would import a name or call it, it gets a stand-in that does nothing.

Python's own unpickler can be kept from importing. But a few bytes can still make it fill the memory, or hash a
nested tuple for years. Here each opcode costs one step, and only the keys that are strings are kept.
"""

import pickletools
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_VALUES = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES"),
}
_TUPLE_SIZES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class Name(NamedTuple):
    """A class or a function that was not imported."""

    module: str
    name: str


@dataclass(eq=False, repr=False)
class Call:
    """A call that was not made, with what the pickle would have put into its result."""

    function: Any
    arguments: Any
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)


class Persistent(NamedTuple):
    """A reference to something that is stored outside the pickle."""

    id: Any


def load_inert(stream: IO[bytes]) -> Any:
    """Reads one binary pickle. Damage raises ValueError, TypeError, LookupError or AttributeError."""
    stack: list[Any] = []
    outer_stacks: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(stream):
        name = opcode.name
        if name in _VALUES:
            stack.append(argument)
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in ("EMPTY_LIST", "EMPTY_SET"):
            stack.append([])
        elif name == "EMPTY_DICT":
            stack.append({})
        elif name in _TUPLE_SIZES:
            stack.append(tuple(_pop(stack, _TUPLE_SIZES[name])))
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if name == "MEMOIZE" else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name == "GLOBAL":
            stack.append(Name(*str(argument).split(" ", 1)))
        elif name == "STACK_GLOBAL":
            stack.append(Name(*_pop(stack, 2)))
        elif name in ("REDUCE", "NEWOBJ"):
            stack.append(Call(*_pop(stack, 2)))
        elif name == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif name == "BINPERSID":
            stack.append(Persistent(stack.pop()))
        elif name == "APPEND":
            item = stack.pop()
            stack[-1].append(item)
        elif name == "SETITEM":
            key_and_value = _pop(stack, 2)
            _set_items(stack[-1], key_and_value)
        elif name == "MARK":
            outer_stacks.append(stack)
            stack = []
        elif name in ("TUPLE", "APPENDS", "ADDITEMS", "SETITEMS"):
            marked, stack = stack, outer_stacks.pop()
            if name == "TUPLE":
                stack.append(tuple(marked))
            elif name == "SETITEMS":
                _set_items(stack[-1], marked)
            else:
                stack[-1].extend(marked)
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"the opcode {name}")
    return stack.pop()


def items_of(mapping: Any) -> dict[Any, Any]:
    """Those of a dict, or of what would have been an OrderedDict."""
    if isinstance(mapping, Call):
        return mapping.items
    if isinstance(mapping, dict):
        return mapping
    raise TypeError("no mapping")


def _pop(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _set_items(mapping: Any, keys_and_values: list[Any]) -> None:
    for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
        # The others are of no use here, and could be chosen to collide.
        if isinstance(key, str):
            items_of(mapping)[key] = value
