import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertsmith.text.learning import split_chunks, split_sentences


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Okafor paid $3.50 for it.", "Was it worth that?", "Yes!"],
        ["今天下雨。", "你带伞了吗？", "没有！"],
        ["我用Python 3.11写程序。", "It runs well."],
    ],
)
def test_english_chinese_and_mixed(sentences):
    joiner = " " if sentences[0].isascii() else ""
    assert [sentence.strip() for sentence in split_sentences(joiner.join(sentences))] == sentences


@given(text=st.text(st.sampled_from("ab A.!?\"'()“”。！中 \u2028") | st.characters(codec="utf-8")))
def test_splitting_loses_nothing_but_spaces(text):
    assert "".join("".join(split_sentences(text)).split()) == "".join(text.split())


@pytest.mark.parametrize("unit", ["Some words here. ", "word ", "字"])
def test_a_long_paragraph_is_cut_between_its_units(unit):
    pieces = list(split_chunks(unit * 20_000))
    assert "".join(pieces) == unit * 20_000
    assert all(len(piece) <= 4096 and len(piece) % len(unit) == 0 for piece in pieces)
