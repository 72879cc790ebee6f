"""Text to token ids, and back."""

from collections.abc import Iterable, Sequence

from tokenizers import Encoding

from bertsmith.disk.paths import AnyPath
from bertsmith.errors import InputError, check_range
from bertsmith.results import Tokens
from bertsmith.text.backend import plain_backend, without_surrogates
from bertsmith.text.vocabulary import Vocabulary
from bertsmith.text.vocabulary_files import open_vocabulary
from bertsmith.text.windows import trim_longer

MAX_TEXT = 2_000_000
_MAX_LENGTH = 2**20


class Tokenizer:
    """BERT's WordPiece tokenizer. A special token that is typed in a text, such as `[SEP]`, is ordinary text.

    With a vocabulary of BERT-pytorch's kind, it looks up whatever stands between spaces.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._backend = plain_backend(vocabulary)
        self.pad_id, self.unk_id, self.cls_id, self.sep_id, self.mask_id = (
            vocabulary.ids[name] for name in vocabulary.specials
        )

    @classmethod
    def load(cls, source: AnyPath) -> "Tokenizer":
        """Opens a vocabulary.

        Args:
            source: A `vocab.txt`, a pickled `WordVocab`, a vocabulary or model folder, or a name on the hub.

        Returns:
            Its tokenizer.
        """
        return cls(open_vocabulary(source))

    @property
    def vocab(self) -> dict[str, int]:
        """From token to id."""
        return self.vocabulary.ids

    def __len__(self) -> int:
        return len(self.vocabulary.tokens)

    def encode(self, text: str, pair: str | None = None, *, max_length: int | None = None) -> list[int]:
        """Turns a text into token ids.

        Args:
            text: The text, or the first of a pair.
            pair: The second text.
            max_length: Cut or pad to this many tokens.

        Returns:
            The ids of `[CLS] text [SEP]`, or of `[CLS] text [SEP] pair [SEP]`.
        """
        return self.tokenize(text, pair, max_length=max_length)["ids"]

    def tokenize(self, text: str, pair: str | None = None, *, max_length: int | None = None) -> Tokens:
        """Turns a text into tokens, and says where each came from.

        Args:
            text: The text, or the first of a pair.
            pair: The second text.
            max_length: Cut or pad to this many tokens.

        Returns:
            A dict of `tokens`, `ids`, `segments` and `offsets`, and how many tokens were `cut`.
        """
        sides = [self.spans(side) for side in ([text] if pair is None else [text, pair])]
        kept = [len(side) for side in sides]
        if max_length is not None:
            check_range("--max-length", max_length, len(sides) + 1, _MAX_LENGTH)
            kept = list(trim_longer(kept[0], sum(kept[1:]), max_length - len(sides) - 1))
        ids, segments, offsets = [self.cls_id], [0], [(0, 0)]
        for segment, (side, size) in enumerate(zip(sides, kept, strict=False)):
            ids += [*side.ids[:size], self.sep_id]
            offsets += [*side.offsets[:size], (0, 0)]
            segments += [segment] * (size + 1)
        padding = (max_length or len(ids)) - len(ids)
        ids += [self.pad_id] * padding
        return {
            "tokens": [self.vocabulary.tokens[index] for index in ids],
            "ids": ids,
            "segments": segments + [0] * padding,
            "offsets": [list(span) for span in offsets + [(0, 0)] * padding],
            "cut": sum(map(len, sides)) - sum(kept),
        }

    def decode(self, ids: Iterable[int]) -> str:
        """Turns token ids back into text.

        Args:
            ids: The token ids.

        Returns:
            Their text, without `[CLS]`, `[SEP]` and `[PAD]`.
        """
        shown = [int(index) for index in ids if index not in (self.cls_id, self.sep_id, self.pad_id)]
        for index in shown:
            check_range("A token id", index, 0, len(self) - 1)
        return self._backend.decode(shown)

    def spans(self, text: str) -> Encoding:
        """A text's own tokens, with their offsets."""
        return self._backend.encode(_checked(text))

    def pieces(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text's own tokens, worked out on all cores."""
        return [encoding.ids for encoding in self._backend.encode_batch_fast(list(map(_checked, texts)))]


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"A text is a string, not {repr(text)[:60]}.")
    if len(text) > MAX_TEXT:
        raise InputError(f"One text may have up to {MAX_TEXT:,} characters, and this has {len(text):,}. Split it.")
    return without_surrogates(text)
