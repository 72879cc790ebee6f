"""Reading the pickled `WordVocab` of BERT-pytorch, without that package and without running code from the file."""

import io
import pickle
import pickletools
from pathlib import Path

from bertsmith.errors import InputError
from bertsmith.notes import counted, warn
from bertsmith.text.backend import without_surrogates
from bertsmith.text.pipeline import unusable_name
from bertsmith.text.vocabulary import WORD_VOCAB_SPECIALS, Vocabulary, whitespace_vocabulary

# What pickle writes for an object of strings, numbers, lists and dicts. With no tuple of several items and only a
# few containers, a small file cannot unfold into something that takes long to hash or fills the memory.
_CONTAINERS = {"EMPTY_DICT", "EMPTY_LIST", "EMPTY_TUPLE", "TUPLE1", "NEWOBJ", "REDUCE"}
_MEMO_WRITES = {"BINPUT", "LONG_BINPUT"}
_OPCODES = {
    *("PROTO", "FRAME", "STOP", "MARK", "GLOBAL", "STACK_GLOBAL", "BUILD", "MEMOIZE", "BINGET", "LONG_BINGET"),
    *("NONE", "NEWTRUE", "NEWFALSE", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "APPEND", "APPENDS", "SETITEM", "SETITEMS"),
    *_CONTAINERS,
    *_MEMO_WRITES,
}
_MOST_CONTAINERS = 64
_DAMAGE = (pickle.UnpicklingError, ValueError, TypeError, AttributeError, LookupError, EOFError, OverflowError)


class _WordVocab:
    """Stands in for the real class, and only receives its attributes."""

    itos: object = None
    stoi: object = None


class _Counter:
    """Stands in for the counts of the words, which are not needed."""

    def __init__(self, counts: object = None) -> None:
        pass


class _ForeignContentError(Exception):
    pass


class _StandIns(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        # Tutorials copy the class into modules of their own, so its module may be any. None is imported.
        if name == "WordVocab":
            return _WordVocab
        if (module, name) == ("collections", "Counter"):
            return _Counter
        raise _ForeignContentError(repr(f"{module}.{name}"[:80]))


def is_pickle(path: Path) -> bool:
    """No UTF-8 text starts with this byte."""
    with path.open("rb") as file:
        return file.read(1) == pickle.PROTO


def read_word_vocab(content: bytes, name: str) -> Vocabulary:
    words = _words(content, name)
    if tuple(words[: len(WORD_VOCAB_SPECIALS)]) != WORD_VOCAB_SPECIALS:
        raise InputError(
            f"The WordVocab {name} does not start with {', '.join(WORD_VOCAB_SPECIALS)}, as BERT-pytorch's does. "
            "Make it again with `bertsmith bert-vocab`."
        )
    lines = [
        word if without_surrogates(word).split() == [word] else unusable_name(n) for n, word in enumerate(words)
    ]
    if unusable := [word for word, line in zip(words, lines, strict=True) if word != line]:
        warn(
            f"The vocabulary {name} has {counted(len(unusable), 'word')} that splitting on spaces never gives, "
            f"such as {unusable[0][:40]!r}. Each keeps its id."
        )
    return whitespace_vocabulary(lines[len(WORD_VOCAB_SPECIALS) :])


def _words(content: bytes, name: str) -> list[str]:
    """In order of id."""
    try:
        _check_opcodes(content)
        stored = _StandIns(io.BytesIO(content)).load()
        if not isinstance(stored, _WordVocab):
            raise _ForeignContentError("something else")
        words = stored.itos
        if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
            raise TypeError("the words are no list of strings")
        if stored.stoi != {word: index for index, word in enumerate(words)}:
            raise ValueError("the ids are not those of the list")
    except _ForeignContentError as content_name:
        raise InputError(
            f"{name} is a pickle that holds {content_name}. As a pickle can run code, only BERT-pytorch's plain "
            "WordVocab is read. Give one of those, or a vocab.txt."
        ) from None
    except _DAMAGE:
        raise InputError(
            f"{name} is a damaged pickle. Restore it, or make the vocabulary again with `bertsmith bert-vocab`."
        ) from None
    return words


def _check_opcodes(content: bytes) -> None:
    containers = 0
    for opcode, argument, _ in pickletools.genops(content):
        containers += opcode.name in _CONTAINERS
        if opcode.name not in _OPCODES or containers > _MOST_CONTAINERS:
            raise _ForeignContentError("more than words and their counts")
        # The unpickler would allocate whatever these ask for.
        if (opcode.name in _MEMO_WRITES or opcode.name == "FRAME") and int(argument or 0) > len(content):
            raise ValueError("a size beyond that of the file")
