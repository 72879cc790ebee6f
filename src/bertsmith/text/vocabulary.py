"""A vocabulary: its tokens in order of id, and how text is normalised before they are looked up."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from bertsmith.files.paths import hash_values
from bertsmith.text.pipeline import Pipeline

CONTINUATION = "##"
# BERT-pytorch's, in order of id.
WORD_VOCAB_SPECIALS = ("<pad>", "<unk>", "<eos>", "<sos>", "<mask>")


class Specials(NamedTuple):
    pad: str = "[PAD]"
    unk: str = "[UNK]"
    cls: str = "[CLS]"
    sep: str = "[SEP]"
    mask: str = "[MASK]"


class Added(NamedTuple):
    """A token that was added to a finished vocabulary. It is matched whole, before text is split into words."""

    content: str
    normalized: bool


@dataclass(frozen=True)
class Vocabulary:
    lines: tuple[str, ...]  # those of vocab.txt, blank and repeated ones too
    lowercase: bool = True
    strip_accents: bool | None = None  # None follows `lowercase`
    split_hanzi: bool = True
    specials: Specials = Specials()  # noqa: RUF009 (immutable)
    added: tuple[Added, ...] = ()
    whitespace: bool = False  # a token is whatever stands between spaces, as it is written: there are no pieces
    # A tokenizer.json other than BERT's. It decides everything, and `lines` are just its tokens.
    pipeline: Pipeline | None = None
    settings: dict[str, Any] = field(default_factory=dict, compare=False)  # of the checkpoint, to be written back

    @cached_property
    def tokens(self) -> tuple[str, ...]:
        """The token of each id."""
        past_the_lines = dict.fromkeys(added.content for added in self.added).keys() - set(self.lines)
        return self.lines + tuple(added.content for added in self.added if added.content in past_the_lines)

    @cached_property
    def ids(self) -> dict[str, int]:
        """The id of each token. The later of two equal lines counts, as for Google and `transformers`."""
        return {token: index for index, token in enumerate(self.tokens) if token}

    @cached_property
    def ordinary_ids(self) -> list[int]:
        """The ids that text can have, but for the unknown token."""
        special = set(self.specials)
        if self.pipeline:
            special |= {token["content"] for token in self.pipeline.added_tokens if token["special"]}
        return sorted(index for token, index in self.ids.items() if token not in special)

    @property
    def mask_strips(self) -> tuple[bool, bool]:
        """Whether a typed mask takes in the white space before it, and that after it."""
        for token in self.pipeline.added_tokens if self.pipeline else ():
            if token["content"] == self.specials.mask:
                return token["lstrip"], token["rstrip"]
        return False, False

    @cached_property
    def fingerprint(self) -> str:
        # Stored runs hold it, so a field that came later counts only where it is set.
        values: list[Any] = [
            self.lines,
            self.lowercase,
            self.strip_accents,
            self.split_hanzi,
            self.specials,
            self.added,
        ]
        if self.whitespace:
            values.append(self.whitespace)
        if self.pipeline:
            values.append(self.pipeline.definition)
        return hash_values(values)


def whitespace_vocabulary(words: Iterable[str]) -> Vocabulary:
    """BERT-pytorch's special tokens, and then these words."""
    pad, unk, end, start, mask = WORD_VOCAB_SPECIALS
    return Vocabulary(
        (*WORD_VOCAB_SPECIALS, *words),
        lowercase=False,
        split_hanzi=False,
        specials=Specials(pad, unk, start, end, mask),
        whitespace=True,
    )
