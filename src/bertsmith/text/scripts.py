"""The scripts that a vocabulary was made for.

Unknown tokens do not show them. An English vocabulary has 244 hanzi and every Cyrillic letter, and byte-level BPE
can spell anything, but their models have learned neither Chinese nor Russian.
"""

import unicodedata
from functools import cache

from bertsmith.text.spelling import Spelling
from bertsmith.text.vocabulary import Vocabulary

# A vocabulary knows a script if it has this many different pieces in it, or this fraction of all its tokens.
# English ones have up to 313 in hanzi, and multilingual BERT has 122 in Burmese, its smallest script.
_ENOUGH_HANZI, _ENOUGH_PIECES, _ENOUGH_FRACTION = 1000, 100, 0.01
# A smaller vocabulary is little more than an alphabet, and does not show which languages its model has read.
_FEWEST_TOKENS = 1000


@cache
def _script_of(character: str) -> str | None:
    """The first word of a letter's name in Unicode: LATIN, CJK, CYRILLIC. A full-width or bold `a` is Latin."""
    plain = unicodedata.normalize("NFKD", character)[0]
    if unicodedata.category(plain) not in ("Lu", "Ll", "Lo"):
        return None
    return unicodedata.name(plain, "").partition(" ")[0]


class Scripts:
    def __init__(self, vocabulary: Vocabulary, spelling: Spelling) -> None:
        self._size = len(vocabulary.tokens)
        self._spelling = spelling
        self._knows = cache(self._has_enough_pieces)
        self._familiar: set[str] = set()

    def foreign_letters(self, text: str) -> set[str]:
        """The letters of a text whose script the vocabulary does not know."""
        if (text.isascii() and self._knows("LATIN")) or self._familiar.issuperset(text):
            return set()
        new = set(text) - self._familiar
        foreign = {character for character in new if not self._knows(_script_of(character))}
        self._familiar |= new - foreign
        return foreign

    def _has_enough_pieces(self, script: str | None) -> bool:
        if script is None or self._size < _FEWEST_TOKENS:
            return True
        enough = min(_ENOUGH_HANZI if script == "CJK" else _ENOUGH_PIECES, _ENOUGH_FRACTION * self._size)
        pieces = set()
        for index in range(self._size):
            piece = self._spelling.of(index).decode(errors="ignore").strip()
            # Every vocabulary has the Latin alphabet, for names and abbreviations.
            if (len(piece) > 1 or not piece.isascii()) and _script_of(piece[0]) == script:
                pieces.add(piece)
                if len(pieces) >= enough:
                    return True
        return False
