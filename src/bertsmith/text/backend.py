"""BERT's tokenization, as set up in the `tokenizers` library."""

import re

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from bertsmith.text.pipeline import unusable_name
from bertsmith.text.template import Template
from bertsmith.text.vocabulary import Vocabulary

# Where Python's `str.split` splits: at Unicode's white space, and at four control characters.
SPACES = r"[\s\x1c-\x1f]+"
_SURROGATE = re.compile("[\ud800-\udfff]")


def without_surrogates(text: str) -> str:
    """JSON can hold half an emoji, which UTF-8 cannot. Its stand-in keeps the offsets and gives no token."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def splitting_into_words(model: models.Model, vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=vocabulary.split_hanzi,
        strip_accents=vocabulary.strip_accents,
        lowercase=vocabulary.lowercase,
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return backend


def plain_backend(vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    """A tokenizer that adds no special token, and reads a typed `[SEP]` as text."""
    if vocabulary.pipeline:
        specials = {*vocabulary.specials, *(vocabulary.tokens[index] for index in template_of(vocabulary).ids)}
        return vocabulary.pipeline.plain(specials - {""}, vocabulary.ids)
    ids = {
        line if vocabulary.ids.get(line) == index else unusable_name(index): index
        for index, line in enumerate(vocabulary.lines)
    }
    if vocabulary.whitespace:
        backend = tokenizers.Tokenizer(models.WordLevel(ids, unk_token=vocabulary.specials.unk))
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(SPACES), "removed")
    else:
        backend = splitting_into_words(models.WordPiece(ids, unk_token=vocabulary.specials.unk), vocabulary)
        backend.decoder = decoders.WordPiece()
    backend.add_tokens([AddedToken(added.content, normalized=added.normalized) for added in vocabulary.added])
    return backend


def standard_backend(vocabulary: Vocabulary, typed: list[str] | None = None) -> tokenizers.Tokenizer:
    """The tokenizer of `tokenizer.json`. It reads every special token in a text, or with BERT's only `typed`."""
    if vocabulary.pipeline:
        return vocabulary.pipeline.whole()
    backend, specials = plain_backend(vocabulary), vocabulary.specials
    backend.add_special_tokens(list(specials) if typed is None else typed)
    backend.post_processor = _post_processor(vocabulary)
    return backend


def _post_processor(vocabulary: Vocabulary) -> processors.PostProcessor:
    if vocabulary.pipeline:
        return vocabulary.pipeline.without_vocabulary().post_processor
    cls, sep = vocabulary.specials.cls, vocabulary.specials.sep
    return processors.BertProcessing((sep, vocabulary.ids[sep]), (cls, vocabulary.ids[cls]))


def template_of(vocabulary: Vocabulary) -> Template:
    template = Template.learn(_post_processor(vocabulary))
    assert template is not None  # any other was refused when it was read
    return template
