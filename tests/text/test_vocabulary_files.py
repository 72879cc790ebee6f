import json

import pytest
import transformers

from bertsmith import InputError, Tokenizer
from bertsmith.text.vocabulary_files import write_vocabulary
from support.commands import spawn
from support.reading import warned
from support.samples import SPECIALS, write


def load(tmp_path, *tokens):
    return Tokenizer.load(write(tmp_path / "given" / "vocab.txt", "\n".join((*SPECIALS, *tokens)) + "\n"))


def test_a_line_separator_is_a_token_also_after_saving(tmp_path):
    first = load(tmp_path, "\u2028", "##\u2028", "我")
    write_vocabulary(tmp_path, first.vocabulary)
    for tokenizer in (first, Tokenizer.load(tmp_path)):
        assert len(tokenizer) == 8
        assert tokenizer.encode("我") == [2, 7, 3]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode("我") == [2, 7, 3]


def test_an_id_is_its_line_number_past_blank_and_repeated_lines(tmp_path, caplog):
    tokenizer = load(tmp_path, "a", "", "a", "b")
    assert warned(caplog, 2, "repeated", "line 6")
    assert len(tokenizer) == 9
    assert tokenizer.encode("a b") == [2, 7, 8, 3]
    write_vocabulary(tmp_path, tokenizer.vocabulary)
    assert Tokenizer.load(tmp_path).encode("a b") == [2, 7, 8, 3]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode("a b") == [2, 7, 8, 3]


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize(("newline", "end"), [("\n", "\n"), ("\n", ""), ("\r\n", "\r\n"), ("\r\n", "")])
def test_line_endings_and_a_bom_do_not_change_ids(tmp_path, start, newline, end):
    tokenizer = Tokenizer.load(write(tmp_path / "v.txt", start + newline.join((*SPECIALS, "a", "我")) + end))
    assert tokenizer.vocab == {token: index for index, token in enumerate((*SPECIALS, "a", "我"))}


def test_the_locale_does_not_change_ids(tmp_path):
    load(tmp_path, "a", "我")
    text = write(tmp_path / "text.txt", "我 a\n")
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = spawn("tokenize", tmp_path / "given", "--input", text, "--json", **ascii_locale).json
    assert (result["ids"], result["tokens"][1]) == ([2, 6, 5, 3], "我")


def test_specials_are_found_by_name(tmp_path):
    tokenizer = Tokenizer.load(write(tmp_path / "v.txt", "cat\n[SEP]\n[UNK]\n[PAD]\n[CLS]\ndog\n[MASK]\n"))
    assert tokenizer.encode("cat owl", max_length=6) == [4, 0, 2, 1, 3, 3]
    assert tokenizer.mask_id == 6


def test_a_missing_special_is_named(tmp_path):
    with pytest.raises(InputError, match=r"\[MASK\]"):
        Tokenizer.load(write(tmp_path / "v.txt", "\n".join(SPECIALS[:4])))


@pytest.mark.parametrize(
    ("tokens", "reading", "expected"), [(("the", "The"), "cased", 6), (("the",), "uncased", 5)]
)
def test_casing_is_inferred_with_a_warning_when_there_are_no_settings(tmp_path, caplog, tokens, reading, expected):
    assert load(tmp_path, *tokens).encode("The") == [2, expected, 3]
    assert warned(caplog, reading)


def test_settings_overrule_the_guess(tmp_path):
    write(tmp_path / "given" / "tokenizer_config.json", json.dumps({"do_lower_case": True}))
    assert load(tmp_path, "the", "The").encode("The") == [2, 5, 3]


def test_tokens_added_with_transformers_keep_their_ids(tmp_path):
    write_vocabulary(tmp_path, load(tmp_path, "a", "b").vocabulary)
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    reference.add_tokens(["covid-19", "mRNA"])
    reference.save_pretrained(tmp_path / "extended")
    text = "a COVID-19 b mrna"
    assert Tokenizer.load(tmp_path / "extended").encode(text) == reference.encode(text) == [2, 5, 7, 6, 8, 3]


def test_a_vocabulary_in_another_encoding_is_refused(tmp_path):
    with pytest.raises(InputError, match="UTF-8"):
        Tokenizer.load(write(tmp_path / "v.txt", "\n".join((*SPECIALS, "我")).encode("gbk")))


def test_an_edit_to_only_one_of_the_files_is_refused(tmp_path):
    write_vocabulary(tmp_path, load(tmp_path, "a", "[unused0]").vocabulary)
    Tokenizer.load(tmp_path)
    write(tmp_path / "vocab.txt", "\n".join((*SPECIALS, "a", "covid")))
    with pytest.raises(InputError, match="2 tokens"):
        Tokenizer.load(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    assert Tokenizer.load(tmp_path).encode("covid") == [2, 6, 3]
