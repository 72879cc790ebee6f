"""Reading a tokenizer that is not BERT's own, and telling it from one that is."""

import json
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from bertsmith.disk.limits import MAX_TOKENS
from bertsmith.disk.model_files import ModelFiles
from bertsmith.errors import InputError
from bertsmith.notes import warn
from bertsmith.text.pipeline import Pipeline
from bertsmith.text.template import Template
from bertsmith.text.tokenizer_settings import GENERIC_CLASS, TokenizerSettings, added_token
from bertsmith.text.vocabulary import CONTINUATION, Specials, Vocabulary

_SENTENCEPIECE_FILES = ("sentencepiece.bpe.model", "spiece.model", "tokenizer.model", "spm.model")
_USUAL_NAMES = Specials("<pad>", "<unk>", "<s>", "</s>", "<mask>")
# From the keys of tokenizer_config.json to those of BERT's normalizer.
_NORMALIZER_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def splits_as_bert(pipeline: Pipeline) -> bool:
    normalizer = pipeline.definition.get("normalizer") or {}
    return (
        pipeline.kind == "WordPiece"
        and pipeline.model.get("continuing_subword_prefix", CONTINUATION) == CONTINUATION
        and pipeline.model.get("max_input_chars_per_word", 100) == 100
        and normalizer.get("type") == "BertNormalizer"
        and normalizer.get("clean_text", True)
        and pipeline.definition.get("pre_tokenizer") == {"type": "BertPreTokenizer"}
    )


def wraps_as_bert(pipeline: Pipeline, specials: Specials) -> bool:
    """Also if the file has no template, as `BertTokenizer` then adds its own."""
    post_processor = pipeline.without_vocabulary().post_processor
    if post_processor is None:
        return True
    vocab = pipeline.model["vocab"]
    cls, sep = vocab.get(specials.cls), vocab.get(specials.sep)
    return Template.learn(post_processor) == Template((cls,), (sep,), (sep,), 1)


def without_tokenizer_json(files: ModelFiles, settings: TokenizerSettings) -> dict[str, Any]:
    """What that file would hold, for a RoBERTa that was saved as vocab.json and merges.txt. Others are refused."""
    if settings.class_name == "RobertaTokenizer":
        vocab, merges = files.find("vocab.json"), files.find("merges.txt")
        if vocab and merges:
            try:
                backend = tokenizers.Tokenizer(models.BPE.from_file(str(vocab), str(merges)))
            except Exception as error:  # the library raises nothing narrower
                raise ValueError(error) from None
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            backend.decoder = decoders.ByteLevel()
            cls, sep = settings.special("cls") or _USUAL_NAMES.cls, settings.special("sep") or _USUAL_NAMES.sep
            ids = backend.get_vocab()
            backend.post_processor = processors.RobertaProcessing(
                (sep, ids[sep]), (cls, ids[cls]), add_prefix_space=False
            )
            return json.loads(backend.to_str())
    remedy = "Open it with AutoTokenizer of transformers, whose save_pretrained writes that file."
    if sentencepiece := next(filter(files.find, _SENTENCEPIECE_FILES), None):
        raise InputError(
            f"{files.name} has a SentencePiece model, {sentencepiece}, and no tokenizer.json. {remedy}"
        )
    if files.find("vocab.txt"):
        raise InputError(f"{files.name} has a {settings.class_name} tokenizer and no tokenizer.json. {remedy}")
    raise InputError(f"{files.name} has no vocab.txt or tokenizer.json. Copy the model's vocabulary into it.")


def pipeline_vocabulary(name: str, stored: dict[str, Any], settings: TokenizerSettings, cased: bool) -> Vocabulary:
    pipeline = Pipeline(_with_settings(stored, settings))
    tokens = pipeline.tokens()
    if len(tokens) > MAX_TOKENS:
        raise InputError(f"The vocabulary of {name} is too large: the limit is {MAX_TOKENS:,} tokens.")
    steps = pipeline.without_vocabulary()
    template = Template.learn(steps.post_processor)
    if template is None:
        raise InputError(
            f"The tokenizer.json of {name} does not put special tokens before, between and after two texts, as in "
            "`[CLS] A [SEP] B [SEP]` or `<s> A </s></s> B </s>`. Give it such a post_processor."
        )
    if max(template.ids) >= len(tokens):
        raise ValueError("the template has an id that the vocabulary lacks")
    lowercase = steps.normalizer is not None and steps.normalizer.normalize_str("A").endswith("a")
    if cased and lowercase:
        raise InputError(
            f"The tokenizer.json of {name} lower-cases text, and is taken as it is. Leave out --cased."
        )
    specials = _specials(name, pipeline, tokens, template, settings)
    kept = settings.kept
    if settings.is_bert and not (splits_as_bert(pipeline) and wraps_as_bert(pipeline, specials)):
        warn(
            f"The tokenizer.json of {name} differs from what {settings.class_name} does. bertsmith follows the "
            "file, and transformers 5 the class."
        )
        kept["tokenizer_class"] = GENERIC_CLASS
    if (
        kept.setdefault("tokenizer_class", GENERIC_CLASS) == GENERIC_CLASS
        and template.separator_in_first is not None
    ):
        kept.setdefault("model_input_names", ["input_ids", "token_type_ids", "attention_mask"])
    return Vocabulary(tokens, lowercase, specials=specials, pipeline=pipeline, settings=kept)


def _with_settings(stored: dict[str, Any], settings: TokenizerSettings) -> dict[str, Any]:
    """tokenizer.json with what `transformers` takes from the other files, and with no truncation or padding."""
    added = list(settings.added.values())
    definition: dict[str, Any] = stored | {"truncation": None, "padding": None, "added_tokens": added}
    config = settings.config
    normalizer, pre_tokenizer = stored.get("normalizer") or {}, stored.get("pre_tokenizer") or {}
    if normalizer.get("type") == "BertNormalizer" and not settings.is_generic:
        given = {own: config[key] for key, own in _NORMALIZER_KEYS.items() if key in config}
        definition["normalizer"] = normalizer | given
    if pre_tokenizer.get("type") == "ByteLevel" and "add_prefix_space" in config and not settings.is_generic:
        definition["pre_tokenizer"] = pre_tokenizer | {"add_prefix_space": bool(config["add_prefix_space"])}
    known = {token["content"] for token in settings.added.values()}
    if isinstance(mask := config.get("mask_token"), dict) and mask["content"] not in known:
        index = Pipeline(definition).tokens().index(mask["content"])
        added.append(added_token(index, mask | {"special": True}))
    if markers := [marker for marker in settings.extra_specials if marker not in known]:
        tokens = Pipeline(definition).tokens()
        added += [
            added_token(tokens.index(marker), {"content": marker, "normalized": False, "special": True})
            for marker in markers
            if marker in tokens
        ]
    added.sort(key=lambda token: token["id"])
    return definition


def _specials(
    name: str, pipeline: Pipeline, tokens: tuple[str, ...], template: Template, settings: TokenizerSettings
) -> Specials:
    known = set(filter(None, tokens))

    def find(role: str) -> str:
        names = (settings.special(role), getattr(Specials(), role), getattr(_USUAL_NAMES, role))
        return next((token for token in names if token in known), "")

    unknown_id = pipeline.model.get("unk_id")
    unknown = pipeline.model.get("unk_token") if unknown_id is None else tokens[unknown_id]
    if unknown and unknown not in known:
        raise InputError(f"The vocabulary {name} lacks its unknown token, {unknown}. Restore or download it.")
    specials = Specials(
        pad=find("pad"),
        unk=unknown or find("unk"),  # byte-level BPE needs none
        cls=tokens[template.opening[0]],
        sep=tokens[template.closing[-1]],
        mask=find("mask"),
    )
    if missing := [f"{role}_token" for role in ("pad", "mask") if not getattr(specials, role)]:
        raise InputError(
            f"The vocabulary {name} lacks a {' and a '.join(missing)}. Set it in tokenizer_config.json."
        )
    return specials
