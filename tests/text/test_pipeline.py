"""Tokenizers other than BERT's own, against `transformers`."""

import json
import pickle
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import transformers
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors

from bertsmith import InputError, Tokenizer
from bertsmith.files.model_files import ModelFiles
from bertsmith.pretraining.masking import Words
from bertsmith.text.vocabulary import standard_backend
from bertsmith.text.vocabulary_files import read_vocabulary, write_vocabulary
from support.outside import hub, shared
from support.samples import SPECIALS, corpus_of, tokenizer_of, write
from support.tokenizer_kinds import KINDS, backend_of, save_tokenizer

PARTS = [
    *" \n\t.,北京在。😀𠮷\u200b\u00a0",
    "  ",
    "e\u0301",
    "İzmir",
    "ＡＢ",
    "12",
    "cat",
    " the",
    "Oslo",
    "x" * 101,
]
texts = st.lists(st.sampled_from(PARTS), max_size=10).map("".join)


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Ours, the reference, and the reference on what we saved."""

    @cache
    def open_kind(kind):
        given, saved = (
            save_tokenizer(tmp_path_factory.mktemp(kind), backend_of(kind)),
            tmp_path_factory.mktemp(kind),
        )
        ours = Tokenizer.load(given)
        write_vocabulary(saved, ours.vocabulary)
        assert Tokenizer.load(saved).vocabulary.fingerprint == ours.vocabulary.fingerprint
        return ours, *map(transformers.AutoTokenizer.from_pretrained, (given, saved))

    return open_kind


@pytest.mark.parametrize("kind", KINDS)
@given(texts, texts.filter(bool))
@example("rain\nbow a\u00a0b e\u0301 İzmir ab中cd", "x" * 101)
def test_ids_equal_the_reference_also_after_saving(opened, kind, text, pair):
    ours, *references = opened(kind)
    for reference in references:
        assert ours.encode(text) == reference.encode(text)
        expected, result = reference(text, pair, return_token_type_ids=True), ours.tokenize(text, pair)
        assert (result["ids"], result["segments"]) == (expected["input_ids"], expected["token_type_ids"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_typed_special_token_is_text_also_after_pickling(opened, kind):
    ours, text = opened(kind)[0], "a </s> or<s> <pad> <mask> <unk>"
    for tokenizer in (ours, pickle.loads(pickle.dumps(ours))):
        ids = tokenizer.encode(text)
        assert min(ids[1:-1]) > 4
        assert tokenizer.decode(ids).replace(" ", "") == text.replace(" ", "")


@pytest.mark.parametrize("kind", KINDS)
@given(texts)
def test_words_are_in_order_and_hold_every_letter_and_no_outer_space(opened, kind, text):
    words = opened(kind)[0].spans(text).words()
    assert all(one.end <= other.start and one.end_token <= other.first_token for one, other in pairwise(words))
    assert all(text[word.start : word.end] == text[word.start : word.end].strip() != "" for word in words)
    covered = {place for word in words for place in range(word.start, word.end)}
    assert covered >= {place for place, character in enumerate(text) if character.isalnum()}


@pytest.mark.parametrize("kind", KINDS)
def test_a_word_ends_at_punctuation_hanzi_and_emoji(opened, kind):
    text = "  Ann  去了 Oslo, 😀我在be\u0301rn."
    words = [text[word.start : word.end] for word in opened(kind)[0].spans(text).words()]
    assert words == ["Ann", "去", "了", "Oslo", ",", "😀", "我", "在", "be\u0301rn", "."]


@pytest.mark.parametrize("kind", KINDS)
def test_whole_words_are_found_from_ids_alone(opened, kind):
    ours = opened(kind)[0]

    def words(text, terms=()):
        ids = np.array(ours.pieces([text])[0])
        runs = np.split(ids, np.flatnonzero(Words(ours, terms).starts(ids))[1:])
        return [ours.spelling.text(run).replace(" ", "") for run in runs]

    assert words("The Oslo cat, 我在北京。今天") == ["The", "Oslo", "cat", ",", "我", "在", "北京", "。", "今天"]
    assert words("a big cat cats 我在北京", ["big cat", "在北京"]) == ["a", "bigcat", "cats", "我", "在北京"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_document_in_the_cache_has_the_ids_of_its_whole_text(opened, kind):
    ours, reference, _ = opened(kind)
    corpus = corpus_of(["The cat drinks. The dog buries bones. \nThe owl hunts."], ours)
    whole = "The cat drinks. The dog buries bones. The owl hunts."
    assert corpus.sentences == 3
    assert corpus.tokens.tolist() == reference.encode(whole, add_special_tokens=False)


def test_tokens_are_shown_as_text(opened):
    ours = opened("bytes")[0]
    assert ours.spelling.shown_sequence(ours.encode("a cat\n我")) == [
        "<s>",
        "a",
        "cat",
        "␣",
        "我",
        "我",
        "我",
        "</s>",
    ]


@pytest.mark.parametrize("change", ["normalizer", "pre_tokenizer", "single_word"])
def test_an_edited_tokenizer_json_of_a_bert_is_applied_and_saved(tmp_path, change):
    vocabulary = tokenizer_of("abc", "1", "2", "12", "a", "##bc", "##x").vocabulary
    write_vocabulary(tmp_path, vocabulary)
    backend, text = standard_backend(vocabulary), "ＡＢＣ 12 abcx ax"
    if change == "normalizer":
        backend.normalizer = normalizers.Sequence([normalizers.NFKC(), backend.normalizer])
    elif change == "pre_tokenizer":
        backend.pre_tokenizer = pre_tokenizers.Sequence([backend.pre_tokenizer, pre_tokenizers.Digits(True)])
    else:
        backend.add_tokens([AddedToken("cx", single_word=True)])
    backend.save(str(tmp_path / "tokenizer.json"))
    ours, saved = Tokenizer.load(tmp_path), tmp_path / "saved"
    saved.mkdir()
    write_vocabulary(saved, ours.vocabulary)
    assert (
        ours.encode(text)
        == backend.encode(text).ids
        == transformers.AutoTokenizer.from_pretrained(saved).encode(text)
    )


def test_the_special_tokens_map_names_roles_and_markers(tmp_path):
    write(tmp_path / "vocab.txt", "\n".join((*SPECIALS[:4], "<m>", "[E1]", "a")))
    write(
        tmp_path / "special_tokens_map.json",
        json.dumps({"mask_token": "<m>", "additional_special_tokens": ["[E1]"]}),
    )
    ours = Tokenizer.load(tmp_path)
    assert (ours.mask_id, ours.encode("a [E1]")) == (4, [2, 6, 5, 3])


@pytest.mark.parametrize("add_prefix_space", [False, True])
def test_a_roberta_of_vocab_json_and_merges_keeps_its_ids_and_class(tmp_path, add_prefix_space):
    backend_of("bytes").model.save(str(tmp_path))
    settings = {"tokenizer_class": "RobertaTokenizer", "add_prefix_space": add_prefix_space}
    write(tmp_path / "tokenizer_config.json", json.dumps(settings))
    ours, saved = Tokenizer.load(tmp_path), tmp_path / "saved"
    saved.mkdir()
    write_vocabulary(saved, ours.vocabulary)
    for reference in map(transformers.AutoTokenizer.from_pretrained, (tmp_path, saved)):
        assert type(reference).__name__.startswith("RobertaTokenizer")
        assert ours.encode("cat 北京", "the dog") == reference.encode("cat 北京", "the dog")


@pytest.mark.parametrize("file", ["tokenizer_config.json", "config.json"])
@pytest.mark.parametrize("name", ["BertJapaneseTokenizer", "KoBertTokenizer", "MPNetTokenizer"])
def test_a_tokenizer_that_the_files_do_not_describe_is_refused_by_name(tmp_path, file, name):
    write(tmp_path / "vocab.txt", "\n".join(SPECIALS))
    write(tmp_path / file, json.dumps({"tokenizer_class": name}))
    with pytest.raises(InputError, match=name):
        Tokenizer.load(tmp_path)


def test_a_sentencepiece_model_alone_is_refused_by_name(tmp_path):
    write(tmp_path / "sentencepiece.bpe.model", b"\n")
    with pytest.raises(InputError, match=r"sentencepiece\.bpe\.model"):
        Tokenizer.load(tmp_path)


def test_a_template_that_opens_with_no_special_token_is_refused(tmp_path):
    backend = backend_of("unigram")
    backend.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", 2)])
    with pytest.raises(InputError, match="post_processor"):
        Tokenizer.load(save_tokenizer(tmp_path, backend))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "distilbert/distilbert-base-uncased",
        "sentence-transformers/all-mpnet-base-v2",
        "answerdotai/ModernBERT-base",
    ],
)
def test_public_tokenizers_give_the_reference_ids_on_wikipedia(tmp_path, name):
    files = ModelFiles.locate(hub(name, weights=False))
    ours, lines = Tokenizer(read_vocabulary(files)), []
    for path in (shared("enwiki/valid/wiki_98"), shared("zhwiki/wiki_00")):
        lines += filter(str.strip, path.read_text(encoding="utf-8").split("\n"))
    write_vocabulary(tmp_path, ours.vocabulary)
    write(tmp_path / "config.json", files.find("config.json").read_bytes())
    original, saved = map(transformers.AutoTokenizer.from_pretrained, (name, tmp_path))
    assert isinstance(saved, type(original))
    pieces = ours.pieces(lines)
    for reference in (original, saved):
        assert pieces == reference(lines, add_special_tokens=False)["input_ids"]
        expected, result = reference(*lines[:2], return_token_type_ids=True), ours.tokenize(*lines[:2])
        assert (result["ids"], result["segments"]) == (expected["input_ids"], expected["token_type_ids"])
    assert not set(ours.spans(" ".join(ours.vocabulary.specials)).ids) & {ours.cls_id, ours.sep_id, ours.mask_id}
