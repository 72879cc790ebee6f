import pickle
import string
from pathlib import Path

import pytest
import transformers
from hypothesis import example, given
from hypothesis import strategies as st

from bertsmith import InputError, Tokenizer
from bertsmith.files.lines import MAX_TEXT
from bertsmith.text.tokenizer import CountingTokenizer
from support.outside import shared
from support.samples import SPECIALS, tokenizer_of, write

LETTERS = [*string.ascii_letters, *"éİ"]
TOKENS = (*LETTERS, *(f"##{letter}" for letter in LETTERS), *"[]中.", "flight", "##less", "rain", "bow")


@pytest.fixture(scope="module", params=[True, False], ids=["uncased", "cased"])
def twins(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabulary")
    write(folder / "vocab.txt", "\n".join((*SPECIALS, *TOKENS)))
    write(folder / "tokenizer_config.json", f'{{"do_lower_case": {str(request.param).lower()}}}')
    return Tokenizer.load(folder), transformers.BertTokenizer.from_pretrained(folder)


@given(text=st.text(st.characters(codec="utf-8") | st.sampled_from("abAB é中.")))
@example(text="rain\nbow")
@example(text="a\u00a0b")
@example(text="e\u0301")
@example(text="İzmir")
@example(text="ab中cd")
@example(text="a" * 100)
@example(text="a" * 101)
def test_ids_segments_and_offsets_equal_the_reference(twins, text):
    ours, reference = twins[0].tokenize(text, "rain"), twins[1](text, "rain", return_offsets_mapping=True)
    assert ours["ids"] == reference["input_ids"]
    assert ours["segments"] == reference["token_type_ids"]
    assert ours["offsets"] == list(map(list, reference["offset_mapping"]))


@given(first=st.integers(1, 30), second=st.integers(1, 30), length=st.integers(5, 40))
def test_cutting_and_padding_equal_the_reference(twins, first, second, length):
    text, pair = "a " * first, "b " * second
    expected = twins[1](text, pair, max_length=length, truncation=True, padding="max_length")
    got = twins[0].tokenize(text, pair, max_length=length)
    assert (got["ids"], got["segments"]) == (expected["input_ids"], expected["token_type_ids"])
    assert got["cut"] == max(0, first + second + 3 - length)


def test_word_pieces_and_back():
    tokenizer = tokenizer_of(*TOKENS)
    assert tokenizer.tokenize("Flightless")["tokens"] == ["[CLS]", "flight", "##less", "[SEP]"]
    assert tokenizer.decode(tokenizer.encode("Flightless rain", max_length=9)) == "flightless rain"


def test_typed_specials_are_ordinary_text():
    tokens = tokenizer_of(*TOKENS).tokenize("[SEP] [PAD][MASK]")["tokens"]
    assert "".join(tokens[1:-1]).replace("##", "") == "[sep][pad][mask]"
    assert not set(tokens[1:-1]) & set(SPECIALS)


def test_offsets_count_code_points_even_past_half_an_emoji():
    assert tokenizer_of(*TOKENS).tokenize("😀 \ud83d rain")["offsets"][1:-1] == [[0, 1], [4, 8]]


def test_a_text_past_the_limit_is_refused():
    with pytest.raises(InputError, match="2,000,000 characters"):
        tokenizer_of().encode("a" * (MAX_TEXT + 1))


def test_unknown_characters_are_named_as_they_were_typed():
    tokenizer = Tokenizer.load(shared("vocab/bert-base-chinese/vocab.txt"))
    text = "他说“𠮷野家”……"
    result = tokenizer.tokenize(text)
    spans = [span for span, token in zip(result["offsets"], result["tokens"], strict=True) if token == "[UNK]"]
    assert [text[start:end] for start, end in spans] == list("“𠮷”……")
    unknowns = CountingTokenizer(tokenizer)
    unknowns.pieces([text])
    assert all(fact in unknowns.summary for fact in ("5 of 9", "55.56%", "high"))
    assert unknowns.summary.endswith("… “ 𠮷 ”")


def test_tokenizers_pickled_by_an_earlier_release_give_the_same_tokens():
    """The file has a WordPiece tokenizer with an added token and a Unigram one, each with what it returned then."""
    wordpiece, unigram = pickle.loads(Path(__file__).with_name("tokenizers-0.1.pickle").read_bytes())
    for tokenizer, recorded in (wordpiece, unigram):
        assert tokenizer.tokenize("The owl hunts [E1].", "北京").items() >= recorded.items()
