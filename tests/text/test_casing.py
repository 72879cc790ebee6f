"""Lower-casing where a cased vocabulary has no capitals."""

import pytest

from bertsmith import Tokenizer
from bertsmith.text.tokenizer import lowercase_if_needed
from bertsmith.text.vocabulary import Specials, Vocabulary
from bertsmith.text.vocabulary_files import write_vocabulary
from support.outside import hub, package


def cased(*tokens):
    return Tokenizer(Vocabulary((*Specials(), "[unused1]", "<S>", *tokens), lowercase=False))


def test_the_chinese_vocabulary_reads_capitals_here_and_in_transformers(tmp_path):
    tokenizer = lowercase_if_needed(Tokenizer.load(hub("google-bert/bert-base-chinese", weights=False)))
    write_vocabulary(tmp_path, tokenizer.vocabulary)
    text, tokens = "用iPhone看NBA Café", ["用", "iphone", "看", "nba", "cafe"]
    assert Tokenizer.load(tmp_path).tokenize(text)["tokens"][1:-1] == tokens
    assert package("transformers").AutoTokenizer.from_pretrained(tmp_path).tokenize(text) == tokens


@pytest.mark.parametrize(
    "tokens", [("Paris", "paris"), ("好",), ("a", "A", *(f"w{number}" for number in range(500)))]
)
def test_a_vocabulary_with_capitals_or_with_no_letters_stays_cased(tokens):
    tokenizer = cased(*tokens)
    assert lowercase_if_needed(tokenizer) is tokenizer


def test_accents_that_the_vocabulary_has_are_kept():
    assert lowercase_if_needed(cased("café", "cafe")).tokenize("CAFÉ")["tokens"][1] == "café"
