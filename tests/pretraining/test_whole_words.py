from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bertsmith
from bertsmith import InputError
from bertsmith.data.texts import read_terms
from bertsmith.nn.batch import pack
from bertsmith.options import ReadOptions
from bertsmith.pretraining.corpus import CorpusPart
from bertsmith.pretraining.masking import Masker, Words
from bertsmith.pretraining.stream import Sampling, Stream
from support.samples import corpus_of, tokenizer_of, write

TOKENIZER = tokenizer_of(*"我在图书馆看云原生", "flight", "##less", "##ness", "bird", "a", "heart", "attack", "##s")


def cut(text, *terms):
    ids = np.array(TOKENIZER.pieces([text])[0])
    words = np.split(ids, np.flatnonzero(Words(TOKENIZER, terms).starts(ids))[1:])
    return [TOKENIZER.decode(word).replace(" ", "") for word in words]


def test_english_and_chinese_words_in_one_text():
    assert cut("我在图书馆 a flightless bird") == ["我", "在", "图书馆", "a", "flightless", "bird"]


def test_the_longest_term_wins_and_never_ends_inside_a_word():
    assert cut("在云原生图书馆", "云原", "云原生图书", "图书") == ["在", "云原生图书", "馆"]
    assert cut("a heart attack a heart attacks", "Heart Attack") == ["a", "heartattack", "a", "heart", "attacks"]


def test_terms_that_cannot_be_spelled_are_counted(caplog):
    assert cut("a bird", "a zebra") == ["a", "bird"]
    assert "1 dictionary term " in caplog.text


def test_the_real_loader_chooses_words_whole_and_keeps_the_rate():
    part = CorpusPart.whole(corpus_of(["我在图书馆 a flightless bird " * 6] * 200, TOKENIZER))
    stream = Stream(part, TOKENIZER, Sampling(64, False), 0.15, 2048, 0, Words(TOKENIZER))
    batches = [step.batches[0] for step in islice(stream.steps(), 20)]
    for batch in batches:
        chosen = dict(
            zip(batch.rows.tolist(), (TOKENIZER.vocabulary.tokens[id] for id in batch.targets), strict=True)
        )
        for word in ("图书馆", ("flight", "##less")):
            starts = [{row - n for row in chosen if chosen[row] == piece} for n, piece in enumerate(word)]
            assert starts[0] and all(own == starts[0] for own in starts)
    texts = sum(len(batch.packed.lengths) for batch in batches)
    counts = Counter(id for batch in batches for id in batch.targets.tolist())
    assert counts.total() / (54 * texts) == pytest.approx(0.15, abs=0.005)


@given(texts=st.lists(st.lists(st.integers(0, len(TOKENIZER) - 1), max_size=12), min_size=1, max_size=4))
def test_any_ids_give_each_text_with_a_word_a_target_and_never_a_special(texts):
    packed = pack([[TOKENIZER.cls_id, *text, TOKENIZER.sep_id] for text in texts], [0] * len(texts))
    masker = Masker(TOKENIZER, 0.15, Words(TOKENIZER, ["云原生"]))
    batch = masker(packed, np.zeros(len(texts)), np.random.default_rng(0))
    assert (batch.targets >= 5).all()
    assert set(packed.text_of_row[batch.rows]) == {n for n, text in enumerate(texts) if max(text, default=0) >= 5}


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("云原生\ncovid 19\n", "utf-8"),
        ("\ufeff云原生 3 nz\r\n\r\n covid 19 \r\n云原生 n", "utf-8"),
        ("云原生\t30\ncovid 19\t7\n", "gbk"),
        ('云原生,30,n\n"covid 19",7,\n,,\n', "utf-16"),
    ],
)
def test_a_dictionary_is_read_in_any_common_format(tmp_path, content, encoding):
    assert read_terms(write(tmp_path / "terms", content.encode(encoding)), ReadOptions(encoding=encoding)) == [
        "covid 19",
        "云原生",
    ]


@pytest.mark.parametrize(("content", "message"), [("\n \n", "terms.*empty"), ("a\n" + "b" * 201, "terms.*line 2")])
def test_a_file_that_is_no_dictionary_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        bertsmith.pretrain(texts=["a bird"], output=tmp_path / "out", dictionary=write(tmp_path / "terms", content))
