"""Reading a pickle as plain data. Nothing that it names is imported or called.

`torch.load(weights_only=True)` reads neither a module saved before PyTorch 1.6 nor a pickle of protocol 4. Python's
unpickler can be kept from importing, but a few bytes can make it fill the memory or hash a nested tuple for years.
Here each opcode costs one step.
"""

import pickletools
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

# What a damaged pickle raises, here or in the code that looks into its result.
PICKLE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, OverflowError, EOFError)
_MAX_STRUCTURE_OPCODES = 1_000_000  # those that may allocate a container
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


def read_pickle(stream: IO[bytes]) -> tuple[Any, list[Global]]:
    """Returns the next binary pickle's value and the globals that it names. A persistent id stays as it is."""
    stack: list[Any] = []
    outer_stacks: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    named: list[Global] = []
    structure_opcodes = 0
    for opcode, argument, _ in pickletools.genops(stream):
        match name := opcode.name:
            case _ if name in _VALUES or name in _CONSTANTS:
                stack.append(_CONSTANTS.get(name, argument))
                continue
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if name == "MEMOIZE" else argument] = stack[-1]
                continue
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
                continue
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(_pop(stack, int(name[-1]))))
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
            case "APPEND" | "SETITEM":
                items = _pop(stack, 1 if name == "APPEND" else 2)
                _add_items(stack[-1], items)
            case "MARK":
                outer_stacks.append(stack)
                stack = []
            case "TUPLE":
                items, stack = stack, outer_stacks.pop()
                stack.append(tuple(items))
            case "APPENDS" | "ADDITEMS" | "SETITEMS":
                items, stack = stack, outer_stacks.pop()
                _add_items(stack[-1], items)
            case _ if name not in ("PROTO", "FRAME", "BINPERSID", "STOP"):
                raise ValueError(f"the opcode {name}")
        structure_opcodes += 1
        if structure_opcodes > _MAX_STRUCTURE_OPCODES:
            raise ValueError("too many containers")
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
    # Only strings are kept as keys. Others are of no use here, and could be chosen to be slow to hash.
    pairs = zip(items[::2], items[1::2], strict=True)
    items_of(container).update((key, value) for key, value in pairs if isinstance(key, str))
