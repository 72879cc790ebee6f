import os
import pickle
import sys
from collections import Counter

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import bertsmith
from bertsmith import InputError, Tokenizer
from bertsmith.data.texts import open_source
from bertsmith.options import ReadOptions
from bertsmith.pretraining.corpus import prepare
from bertsmith.pretraining.masking import Words
from bertsmith.text import vocabulary_files
from bertsmith.text.learning import split_sentences
from bertsmith.text.vocabulary import Vocabulary
from bertsmith.text.vocabulary_files import write_vocabulary
from support.commands import call
from support.outside import package
from support.samples import SPECIALS, SPECK, write

START = b"\x80\x04cvocab\nWordVocab\n"
LONG = "x" * 150
LINES = [
    "The cat, the Cat and THE café . \t don't stop",
    f"我们 喜欢 北京。上海 也 好 \t {LONG} ##ing ## e\u0301 \x00 a\u200bb [SEP]",
    "Wel_ _come _to _the \t _the <unk> _jungle the cat,",
]
WORDS = sorted({word for line in LINES for word in line.split()})
SPACES = [chr(code) for code in range(sys.maxunicode + 1) if chr(code).isspace()]
texts = st.lists(
    st.sampled_from(WORDS) | st.sampled_from(SPACES) | st.just(" ") | st.characters(codec="utf-8")
).map("".join)


def word_vocab(lines=LINES, **options):
    return package("bert_pytorch.dataset").WordVocab(lines, **options)


@pytest.fixture(scope="module")
def theirs():
    return word_vocab()


@pytest.fixture(scope="module")
def pickled(tmp_path_factory, theirs):
    path = tmp_path_factory.mktemp("pickled") / "vocab.small"
    theirs.save_vocab(path)
    return path


@pytest.fixture(scope="module")
def ours(pickled):
    return Tokenizer.load(pickled)


@pytest.fixture(scope="module")
def model(tmp_path_factory, pickled):
    folder = tmp_path_factory.mktemp("spaced") / "model"
    bertsmith.pretrain(texts=[line.split("\t") for line in LINES], output=folder, vocab=pickled, steps=2, **SPECK)
    return folder


@given(texts)
def test_ids_equal_those_of_bert_pytorch(theirs, ours, text):
    assert ours.encode(text) == theirs.to_seq(text, with_sos=True, with_eos=True)


def test_every_word_and_every_kind_of_space(theirs, ours):
    assert ours.vocab == theirs.stoi
    assert (ours.pad_id, ours.unk_id, ours.sep_id, ours.cls_id, ours.mask_id) == (0, 1, 2, 3, 4)
    for space in [*SPACES, "\u200b", "\u180e", "\ufeff"]:
        text = space.join([*WORDS, "<eos>", "<mask>", "cating"])
        assert ours.encode(text)[1:-1] == theirs.to_seq(text)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("name", ["vocab.txt", "tokenizer.json", "words.pkl"])
def test_the_name_and_the_protocol_do_not_matter(tmp_path, theirs, name, protocol):
    assert Tokenizer.load(write(tmp_path / name, pickle.dumps(theirs, protocol))).vocab == theirs.stoi


def test_a_class_that_was_copied_into_another_module_is_read_and_not_imported(tmp_path, theirs):
    content = pickle.dumps(theirs, 2).replace(b"bert_pytorch.dataset.vocab", b"no_such_module")
    assert Tokenizer.load(write(tmp_path / "v", content)).vocab == theirs.stoi


def test_offsets_decoding_and_words_take_no_token_for_a_piece(ours):
    text = " cat,  ##ing 北京。上海"
    result = ours.tokenize(text)
    assert result["offsets"][1:-1] == [[1, 5], [7, 12], [13, 18]]
    assert ours.decode(result["ids"]) == "cat, ##ing 北京。上海"
    assert Words(ours).starts(result["ids"][1:-1]).all()


def test_unknown_words_are_named_whole(pickled, caplog):
    assert call("tokenize", pickled, "the dogs 南京", "--json").json["ids"][2:] == [1, 1, 2]
    assert caplog.text.rstrip().endswith("words: dogs 南京")


def test_sentences_are_not_cut_inside_a_word(theirs, ours):
    text = "我们 喜欢 北京。上海 也 好 . The cat, don't stop"
    corpus = prepare(open_source(None, [text], ReadOptions()), ours)
    assert corpus.tokens.tolist() == theirs.to_seq(text)
    assert corpus.sentences == 2


@given(st.text('Aa 好。.!?"”\n\u3000', max_size=40))
def test_sentences_hold_the_words_of_their_paragraph(text):
    assert [word for part in split_sentences(text, only_at_spaces=True) for word in part.split()] == text.split()


def test_a_model_splits_alike_when_reloaded_here_and_in_transformers(tmp_path, theirs, model):
    first, second = " ".join(WORDS), "the\x1cCat dogs"
    a, b = theirs.to_seq(first, with_sos=True, with_eos=True), theirs.to_seq(second, with_eos=True)
    reference = transformers.AutoTokenizer.from_pretrained(model)
    assert bertsmith.load(model).tokenizer.encode(first, second) == a + b
    assert reference(first, second)["input_ids"] == a + b
    assert reference(first, second)["token_type_ids"] == [0] * len(a) + [1] * len(b)
    reference.save_pretrained(tmp_path)
    assert Tokenizer.load(tmp_path).encode(first, second) == a + b


def test_fill_reads_both_spellings_of_the_mask(model):
    square, angled = bertsmith.load(model, precision="fp32").predict(["the [MASK] cat,", "the <mask> cat,"])
    (best, *_) = transformers.pipeline("fill-mask", model=str(model))(
        "the <mask> cat,", targets=square["masks"][0][0]["token"]
    )
    assert square["masks"][0][0]["score"] == pytest.approx(best["score"], abs=1e-5)
    assert angled["masks"][0][0] == pytest.approx(square["masks"][0][0])
    assert "with a <mask> in it" in (model / "README.md").read_text("utf-8")


def test_words_that_no_text_can_give_keep_their_ids(tmp_path, caplog):
    theirs = word_vocab([["new\nyork", "new\nyork", "", "", "a", "\ud800"]])
    write_vocabulary(tmp_path, Tokenizer.load(write(tmp_path / "v", pickle.dumps(theirs))).vocabulary)
    assert "3 words that splitting on spaces never gives" in caplog.text
    saved = Tokenizer.load(tmp_path)
    assert (len(saved), saved.vocab["a"]) == (len(theirs), theirs.stoi["a"])


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_code_in_a_pickle_is_refused_and_not_run(tmp_path, protocol):
    theirs = word_vocab()
    theirs.vectors = MakesAFolder(tmp_path / "ran")
    with pytest.raises(InputError, match=r"holds '\w+\.mkdir'" if protocol else None):
        Tokenizer.load(write(tmp_path / "v", pickle.dumps(theirs, protocol)))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (pickle.dumps({"a": 0}), "holds something else"),
        (pickle.dumps(Counter("ab")), "holds something else"),
        (pickle.dumps({(1, 2): 0}), "holds something else"),
        (b"\x80", "holds something else"),
        (START + b".", "holds something else"),
        # Each of these would be read to its end, and so hold "something else", if it were within the limits.
        (START + pickle.EMPTY_LIST * 65 + b".", "damaged"),
        (START + pickle.NONE * 200_000 + b".", "damaged"),
        (START + pickle.MARK * 200_000 + b"N.", "damaged"),
        (START + b"Nr\xff\xff\xff\x7f.", "damaged"),  # a place far out in the memo
        (START + b"}" + b"\x8c\x01aNs" * 2 + b".", "damaged"),  # a repeated key
    ],
    ids=range(10),
)
def test_other_pickles_are_refused(tmp_path, content, complaint):
    with pytest.raises(InputError, match=complaint):
        Tokenizer.load(write(tmp_path / "v", content))


def test_ids_that_are_not_those_of_bert_pytorch_are_refused(tmp_path):
    theirs = word_vocab()
    theirs.itos.reverse()
    with pytest.raises(InputError, match="damaged"):
        Tokenizer.load(write(tmp_path / "v", pickle.dumps(theirs)))
    theirs.vocab_rerank()
    with pytest.raises(InputError, match="does not start with <pad>, <unk>"):
        Tokenizer.load(write(tmp_path / "v", pickle.dumps(theirs)))


def test_a_repeated_word_is_refused(tmp_path):
    theirs = word_vocab()
    theirs.itos.append(theirs.itos[-1])
    theirs.stoi[theirs.itos[-1]] += 1
    with pytest.raises(InputError, match="damaged"):
        Tokenizer.load(write(tmp_path / "v", pickle.dumps(theirs)))


def test_a_vocabulary_of_many_words_is_within_the_limits(tmp_path):
    theirs = word_vocab([[f"w{number}" for number in range(110_000)]])
    assert len(Tokenizer.load(write(tmp_path / "v", pickle.dumps(theirs)))) == len(theirs)


def test_a_pickle_has_a_size_limit(pickled, monkeypatch):
    monkeypatch.setattr(vocabulary_files, "_MAX_BYTES", pickled.stat().st_size - 1)
    with pytest.raises(InputError, match="too large"):
        Tokenizer.load(pickled)


@given(st.data())
def test_a_damaged_pickle_is_refused_or_keeps_its_ids(tmp_path, theirs, pickled, data):
    content = pickled.read_bytes()
    place = data.draw(st.integers(1, len(content) - 1))
    with pytest.raises(InputError):
        Tokenizer.load(write(tmp_path / "v", content[:place]))
    changed = content[:place] + data.draw(st.binary(min_size=1, max_size=1)) + content[place + 1 :]
    try:
        vocab = Tokenizer.load(write(tmp_path / "v", changed)).vocab
    except InputError:
        return
    assert len(vocab) == len(theirs) and len(vocab.items() - theirs.stoi.items()) <= 1


def test_the_fingerprints_that_stored_runs_hold_stay_the_same():
    assert (
        Vocabulary((*SPECIALS, "a")).fingerprint
        == "8cc79c0e78c4820b2cf9d1ca8fe52cbab6c13792098bfae094225356f4c1a429"
    )
    assert Vocabulary((*SPECIALS, "a"), whitespace=True).fingerprint != Vocabulary((*SPECIALS, "a")).fingerprint


@given(st.lists(texts, max_size=4), st.none() | st.integers(3, 30), st.integers(1, 2))
def test_a_learned_vocabulary_equals_that_of_bert_pytorch(more, size, min_count):
    # There, a bare tab or newline would join two words.
    lines = LINES + [line.replace("\t", " ").replace("\n", " ") for line in more]
    learned = bertsmith.train_vocab(
        texts=lines, kind="whitespace", vocab_size=size and size + 5, min_count=min_count
    )
    assert learned.vocab == word_vocab(lines, max_size=size, min_freq=min_count).stoi


@pytest.mark.parametrize(
    ("text", "options", "said"),
    [
        ("a a a b", {"min_count": 2}, "25.00%"),
        ("今天天气很好，我们去公园散步。", {}, "whole phrases became tokens"),
        ("\n".join((*SPECIALS, "a")), {}, "looks like a vocabulary"),
    ],
)
def test_learning_a_vocabulary_warns_of_what_is_lost(caplog, text, options, said):
    bertsmith.train_vocab(texts=["plain words"], kind="whitespace")
    assert said not in caplog.text
    bertsmith.train_vocab(texts=[text], kind="whitespace", **options)
    assert said in caplog.text


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"kind": "whitespace", "min_count": 3}, "3 times"),
        ({"kind": "whitespace", "min_count": 0}, "min_count="),
        ({"min_count": 2}, "min_count=.*whitespace"),
    ],
)
def test_a_count_that_cannot_be_met_is_refused(options, complaint):
    with pytest.raises(InputError, match=complaint):
        bertsmith.train_vocab(texts=["a a b"], **options)
