"""Which texts a vocabulary can read."""

from functools import cache
from string import ascii_lowercase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertsmith import InputError, Tokenizer
from bertsmith.text.tokenizer import BLANK, UNREADABLE, check_readable, why_unreadable
from bertsmith.text.vocabulary import Specials, Vocabulary
from support.outside import hub
from support.samples import tokenizer_of

MINILM, ROBERTA = "sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base"
CHINESE, MULTILINGUAL = "google-bert/bert-base-chinese", "google-bert/bert-base-multilingual-cased"
SMALL = Tokenizer(Vocabulary((*Specials(), "good", "film", "好", "!", "7")))


@cache
def published(name):
    return Tokenizer.load(hub(name, weights=False))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", BLANK),
        (" \t\u3000\n", BLANK),
        ("\u200b\x00", BLANK),
        ("good film", None),
        ("好", None),
        ("good 😀 😀 😀", None),
        ("good Zorro", None),
        ("good 北京", None),
        ("!!", None),
        ("7", None),
        ("😀", UNREADABLE),
        ("😀!", UNREADABLE),
        ("Zorro!!!", UNREADABLE),
        ("good Zorro rides", UNREADABLE),
        ("这部电影好 7 7 7", UNREADABLE),
        ("good film " * 30 + "电影" * 2000, UNREADABLE),
        ("电影" * 200 + " good film" * 500, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_text_is_unreadable_if_most_of_its_words_are_unknown(text, reason):
    assert why_unreadable(SMALL, text) == reason


@pytest.mark.parametrize("name", [MINILM, ROBERTA])
@pytest.mark.parametrize(
    "text", ["这家店太差了", "中国人", "我的iPhone坏了", "Ужасный магазин", "ひどいみせ", "سيء جدا"]
)
def test_an_english_vocabulary_cannot_read_other_scripts_even_where_it_can_spell_them(name, text):
    assert why_unreadable(published(name), text) == UNREADABLE
    assert why_unreadable(published(MULTILINGUAL), text) is None


@pytest.mark.parametrize("name", [MINILM, ROBERTA])
@pytest.mark.parametrize(
    "text", ["Loved it 😍😍😍😍", "We met 习近平 today", "Café Müller", "5 µg", ":)", "I ❤ Москва"]
)
def test_english_with_an_emoji_or_a_foreign_name_is_readable(name, text):
    assert why_unreadable(published(name), text) is None


@pytest.mark.parametrize("text", ["“好”……", "我的iPhone坏了", "房间不错😀😀😀", "very good"])
def test_a_chinese_vocabulary_reads_chinese_with_some_unknown_tokens(text):
    assert why_unreadable(published(CHINESE), text) is None


@given(st.text())
def test_known_words_outweigh_any_shorter_text(text):
    assert why_unreadable(SMALL, text + " good" * (3 * len(text) + 1)) is None


@pytest.mark.parametrize("form", [list, iter])
def test_data_is_refused_by_most_of_its_rows_and_not_by_its_first(form):
    check_readable(SMALL, form([("电影",)] * 1500 + [("good",)] * 1600), "a.csv", "m")
    check_readable(SMALL, form([("",)] * 1500 + [("good",)] * 9), "a.csv", "m")
    with pytest.raises(InputError, match=r"^m .*75%.*a.csv.*'电影'"):
        check_readable(SMALL, form([("good", "电影")] * 3 + [("good", ""), ("", "")]), "a.csv", "m")
    with pytest.raises(InputError, match=r"a\.csv.*blank"):
        check_readable(SMALL, form([("",), (" ",)]), "a.csv", "m")


def test_a_vocabulary_with_only_the_latin_alphabet_does_not_read_english():
    letters = [*ascii_lowercase, *(f"##{letter}" for letter in ascii_lowercase)]
    tokenizer = tokenizer_of(*letters, *map(chr, range(0x4E00, 0x6000)))
    assert why_unreadable(tokenizer, "this hotel is wonderful") == UNREADABLE
    assert why_unreadable(tokenizer, "wifi 不好，价也不低") is None
