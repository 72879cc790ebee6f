"""Tiny tokenizers of each kind that checkpoints have, saved by `transformers` beside a tiny random BERT."""

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from support.samples import WORDS

KINDS = ("bytes", "unigram", "byte_fallback", "wordpiece", "suffix")
_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_CHARACTERS = [*"abcdefghijklmnopqrstuvwxyzé\u0301ABCOT0123456789.,?<>/[]他在北京她也哪去了我今天气好。😀"]
_WORDS = [*(word for word in WORDS if word != "."), "The", "Ann", "Os"]


def _bpe(alphabet, words, **options):
    """Each word is built from the left, a character at a time."""
    tokens, merges = dict.fromkeys([*_SPECIALS, *alphabet]), {}
    for word in words:
        for end in range(1, len(word)):
            start = "".join(word[:end])
            merges[start, word[end]] = tokens[start + word[end]] = None
    return models.BPE({token: index for index, token in enumerate(tokens)}, list(merges), **options)


def _bytes():
    """As RoBERTa's. Most hanzi take three tokens."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = [splitter.pre_tokenize_str(word)[0][0] for word in [*(f" {word}" for word in _WORDS), "北京"]]
    backend = Tokenizer(_bpe(sorted(splitter.alphabet()), words))
    backend.pre_tokenizer, backend.decoder = splitter, decoders.ByteLevel()
    return backend


def _unigram():
    """As XLM-RoBERTa's, which has the special tokens among its pieces."""
    pieces = [(token, 0.0) for token in _SPECIALS] + [(character, -9.0) for character in ["▁", *_CHARACTERS]]
    pieces += [(f"▁{word}", -5.0) for word in _WORDS] + [("北京", -5.0), ("▁今天", -5.0)]
    backend = Tokenizer(models.Unigram(pieces, unk_id=3))
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    backend.decoder = decoders.Metaspace()
    return backend


def _byte_fallback():
    """SentencePiece's BPE, with a merge that makes a special token."""
    alphabet = ["▁", *(f"<0x{byte:02X}>" for byte in range(256)), *filter(str.isascii, _CHARACTERS)]
    words = [*(f"▁{word}" for word in _WORDS), "</s>"]
    backend = Tokenizer(_bpe(alphabet, words, unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    return backend


def _wordpiece():
    """With another normalizer than BERT's, and digits apart."""
    tokens = dict.fromkeys([*_SPECIALS, *_CHARACTERS, *(f"##{character}" for character in _CHARACTERS), *_WORDS])
    backend = Tokenizer(models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="<unk>"))
    backend.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.BertNormalizer(lowercase=False)])
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Digits(True)]
    )
    backend.decoder = decoders.WordPiece()
    return backend


def _suffix():
    """The first BPE, which marks where a word ends."""
    alphabet = [*_CHARACTERS, *(f"{character}</w>" for character in _CHARACTERS)]
    words = [[*word[:-1], f"{word[-1]}</w>"] for word in _WORDS]
    backend = Tokenizer(_bpe(alphabet, words, unk_token="<unk>", end_of_word_suffix="</w>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.BPEDecoder()
    return backend


def backend_of(kind):
    makers = {make.__name__[1:]: make for make in (_bytes, _unigram, _byte_fallback, _wordpiece, _suffix)}
    backend = makers[kind]()
    backend.add_special_tokens([*_SPECIALS[:4], AddedToken("<mask>", lstrip=True, normalized=False)])
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    return backend


def save_tokenizer(folder, backend):
    roles = ("cls_token", "pad_token", "sep_token", "unk_token", "mask_token")
    names = dict(zip(roles, _SPECIALS, strict=True))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names).save_pretrained(folder)
    return folder


def save_model(folder, kind, positions=48):
    backend = backend_of(kind)
    config = transformers.BertConfig(
        vocab_size=backend.get_vocab_size(),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=positions,
        pad_token_id=1,
        initializer_range=0.3,
    )
    torch.manual_seed(0)
    transformers.BertForPreTraining(config).save_pretrained(folder)
    return save_tokenizer(folder, backend)
