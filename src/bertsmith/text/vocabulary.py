"""A vocabulary with its normalization settings, and the `tokenizers.Tokenizer` that it describes.

Pickled tokenizers name the classes here and `Pipeline`, so those must keep their modules and fields.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from bertsmith.files.paths import hash_values
from bertsmith.text.pipeline import Pipeline, unusable_name
from bertsmith.text.template import Template

CONTINUATION = "##"
WORD_VOCAB_SPECIALS = ("<pad>", "<unk>", "<eos>", "<sos>", "<mask>")  # BERT-pytorch's, in order of id
# Where Python's `str.split` splits: at Unicode's white space, and at four control characters.
SPACES = r"[\s\x1c-\x1f]+"
_SURROGATE = re.compile("[\ud800-\udfff]")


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
    lines: tuple[str, ...]  # the lines of vocab.txt, including blank and repeated ones
    lowercase: bool = True
    strip_accents: bool | None = None  # None follows `lowercase`
    split_hanzi: bool = True
    specials: Specials = Specials()  # noqa: RUF009 (immutable)
    added: tuple[Added, ...] = ()
    whitespace: bool = False  # whether text is only split at white space, with no normalization or subwords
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
        """The ids of all tokens that are not special."""
        special = set(self.specials)
        if self.pipeline:
            special |= {token["content"] for token in self.pipeline.added_tokens if token["special"]}
        return sorted(index for token, index in self.ids.items() if token not in special)

    @property
    def mask_strips(self) -> tuple[bool, bool]:
        """The mask token's `lstrip` and `rstrip`: whether it absorbs the white space on each side."""
        for token in self.pipeline.added_tokens if self.pipeline else ():
            if token["content"] == self.specials.mask:
                return token["lstrip"], token["rstrip"]
        return False, False

    @property
    def post_processor(self) -> processors.PostProcessor:
        if self.pipeline:
            return self.pipeline.without_vocabulary().post_processor
        cls, sep = self.specials.cls, self.specials.sep
        return processors.BertProcessing((sep, self.ids[sep]), (cls, self.ids[cls]))

    @cached_property
    def template(self) -> Template:
        template = Template.from_post_processor(self.post_processor)
        assert template is not None  # any other post-processor was refused when it was read
        return template

    @cached_property
    def fingerprint(self) -> str:
        # Runs store this hash, so a field that was added later counts only where it is set.
        values: list[Any] = [self.lines, self.lowercase, self.strip_accents, self.split_hanzi]
        values += [self.specials, self.added]
        if self.whitespace:
            values.append(self.whitespace)
        if self.pipeline:
            values.append(self.pipeline.definition)
        return hash_values(values)


def whitespace_vocabulary(words: Iterable[str]) -> Vocabulary:
    """A vocabulary of BERT-pytorch's special tokens followed by these words."""
    pad, unk, end, start, mask = WORD_VOCAB_SPECIALS
    return Vocabulary(
        (*WORD_VOCAB_SPECIALS, *words),
        lowercase=False,
        split_hanzi=False,
        specials=Specials(pad, unk, start, end, mask),
        whitespace=True,
    )


def without_surrogates(text: str) -> str:
    """JSON can hold half an emoji, which UTF-8 cannot. Its replacement keeps the offsets and gives no token."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def bert_backend(model: models.Model, vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    """A tokenizer with BERT's normalizer and pre-tokenizer in front of this model."""
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=vocabulary.split_hanzi,
        strip_accents=vocabulary.strip_accents,
        lowercase=vocabulary.lowercase,
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return backend


def plain_backend(vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    """A tokenizer that adds no special token, and reads a `[SEP]` in a text as ordinary text."""
    if vocabulary.pipeline:
        specials = {*vocabulary.specials, *(vocabulary.tokens[index] for index in vocabulary.template.ids)}
        return vocabulary.pipeline.load_plain(specials - {""}, vocabulary.ids)
    ids = {
        line if vocabulary.ids.get(line) == index else unusable_name(index): index
        for index, line in enumerate(vocabulary.lines)
    }
    if vocabulary.whitespace:
        backend = tokenizers.Tokenizer(models.WordLevel(ids, unk_token=vocabulary.specials.unk))
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(SPACES), "removed")
    else:
        backend = bert_backend(models.WordPiece(ids, unk_token=vocabulary.specials.unk), vocabulary)
        backend.decoder = decoders.WordPiece()
    backend.add_tokens([AddedToken(added.content, normalized=added.normalized) for added in vocabulary.added])
    return backend


def standard_backend(vocabulary: Vocabulary, typed: list[str] | None = None) -> tokenizers.Tokenizer:
    """The tokenizer to save as `tokenizer.json`, which matches special tokens in a text.

    For BERT's tokenizer, `typed` limits which special tokens are matched.
    """
    if vocabulary.pipeline:
        return vocabulary.pipeline.load()
    backend, specials = plain_backend(vocabulary), vocabulary.specials
    backend.add_special_tokens(list(specials) if typed is None else typed)
    backend.post_processor = vocabulary.post_processor
    return backend
