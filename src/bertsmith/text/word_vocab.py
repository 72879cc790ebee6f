"""Reading the pickled `WordVocab` of BERT-pytorch, without that package and without running code from the file."""

import io
import pickle
from pathlib import Path

from bertsmith.errors import InputError
from bertsmith.files.pickles import PICKLE_ERRORS, Call, read_pickle
from bertsmith.notes import counted, warn
from bertsmith.text.pipeline import unusable_name
from bertsmith.text.vocabulary import WORD_VOCAB_SPECIALS, Vocabulary, whitespace_vocabulary, without_surrogates


def is_pickle(path: Path) -> bool:
    """No UTF-8 text starts with the first byte of a pickle."""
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
    try:
        stored, classes = read_pickle(io.BytesIO(content))
    except PICKLE_ERRORS:
        raise InputError(damaged) from None
    # Tutorials copy the class into modules of their own, so its module may be any.
    others = [".".join(found) for found in classes if found.name not in ("WordVocab", "Counter")]
    if others or not isinstance(stored, Call) or getattr(stored.function, "name", None) != "WordVocab":
        raise InputError(
            f"{name} is a pickle that holds {repr(others[0][:80]) if others else 'something else'}. As a pickle "
            "can run code, only BERT-pytorch's plain WordVocab is read. Give one of those, or a vocab.txt."
        )
    words = stored.state.get("itos") if isinstance(stored.state, dict) else None
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise InputError(damaged)
    if stored.state.get("stoi") != {word: index for index, word in enumerate(words)}:
        raise InputError(damaged)
    return words
