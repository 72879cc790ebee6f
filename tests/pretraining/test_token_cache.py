import os
import re
import sys
from itertools import count

import pytest

import bertsmith
from bertsmith import InputError
from bertsmith.data.texts import open_source
from bertsmith.options import ReadOptions
from bertsmith.pretraining import corpus as corpus_module
from bertsmith.pretraining.corpus import prepare
from support.commands import python
from support.samples import corpus_of, tokenizer_of, write

WORDS = ("a", "b", "A", ".")


def tokens_of(path, tokenizer=None):
    return prepare(open_source(path, None, ReadOptions()), tokenizer or tokenizer_of(*WORDS)).tokens.tolist()


@pytest.mark.parametrize("batch_characters", [1, 2**19])
def test_the_layout(cache, monkeypatch, caplog, batch_characters):
    monkeypatch.setattr(corpus_module, "_BATCH_CHARACTERS", batch_characters)
    corpus = corpus_of(["Bb. Aa bb.\nBb", "\u200b", ("aa", "bb. Bb."), "aa"], tokenizer_of("aa", "bb", "."))
    assert corpus.tokens.tolist() == [6, 7, 5, 6, 7, 6, 5, 6, 7, 6, 7, 5]
    assert corpus.sentence_edges.tolist() == [0, 2, 5, 6, 7, 11, 12]
    assert corpus.document_edges.tolist() == [0, 3, 5, 6]
    assert corpus.is_pair.tolist() == [False, True, False]
    assert corpus.counts.tolist() == [0, 0, 0, 0, 0, 3, 5, 4]
    assert any("invisible" in message and re.search(r"\b1\b", message) for message in caplog.messages)


def test_a_long_corpus_logs_its_progress(cache, monkeypatch, caplog):
    monkeypatch.setattr(corpus_module, "_BATCH_CHARACTERS", 1)
    monkeypatch.setattr("bertsmith.notes.monotonic", count(step=25).__next__)
    corpus_of([("a", "b")] * 4, tokenizer_of(*WORDS))
    assert re.findall(r"(\d+) sentences", caplog.text) == ["6"]


def test_ids_past_sixteen_bits_survive():
    assert corpus_of(["w69999"], tokenizer_of(*(f"w{n}" for n in range(70_000)))).tokens.tolist() == [70_004]


def test_a_second_run_reuses_the_cache_and_still_reports_unknowns(tmp_path, cache, caplog):
    path = write(tmp_path / "a.txt", "a ? b")
    tokens_of(path)
    caplog.clear()
    assert tokens_of(path) == [5, 1, 6]
    assert "Tokenizing" not in caplog.text
    assert "1 of 3 tokens" in caplog.text


def test_any_change_rebuilds_the_cache(tmp_path, cache):
    path = write(tmp_path / "a.txt", "A b")
    assert tokens_of(path) == [5, 6]
    times = path.stat().st_atime_ns, path.stat().st_mtime_ns
    os.utime(write(path, "A a"), ns=times)
    assert tokens_of(path) == [5, 5]
    assert tokens_of(path, tokenizer_of("b", "a")) == [6, 6]
    assert tokens_of(path, tokenizer_of(*WORDS, lowercase=False)) == [7, 5]


def test_a_killed_preparation_is_not_taken_as_complete(tmp_path, cache, caplog):
    path = write(tmp_path / "a.txt", "a b\n" * 50)
    code = """
import os, sys
from bertsmith.pretraining import corpus as corpus_module
from bertsmith.data.texts import open_source
from bertsmith.options import ReadOptions
from bertsmith.text.tokenizer import Tokenizer, Vocabulary
corpus_module.write_json = lambda *_: os._exit(9)
lines = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "A", ".")
corpus_module.prepare(open_source(sys.argv[1], None, ReadOptions()), Tokenizer(Vocabulary(lines)))
"""
    assert python(code, path).code == 9
    assert len(list(cache.glob("*/tokens"))) == 1
    assert tokens_of(path) == [5, 6] * 50
    assert "Tokenizing" in caplog.text
    assert len(list(cache.glob("*/tokens"))) == 1


def test_a_truncated_cache_is_rebuilt(tmp_path, cache):
    path = write(tmp_path / "a.txt", "a b a b")
    tokens_of(path)
    os.truncate(next(cache.glob("*/tokens")), 2)
    assert tokens_of(path) == [5, 6, 5, 6]


@pytest.mark.parametrize(("text", "message"), [("", r"a\.txt.*empty"), ("中文", r"a\.txt.*vocabulary")])
def test_nothing_to_train_on(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        bertsmith.pretrain(write(tmp_path / "a.txt", text), vocab=tokenizer_of(*WORDS), prepare_only=True)


PEAK_HEAP = """
import sys
from bertsmith import Tokenizer
from bertsmith.pretraining.corpus import prepare
from bertsmith.data.texts import open_source
from bertsmith.options import ReadOptions
for path in sys.argv[2:]:
    prepare(open_source(path, None, ReadOptions()), Tokenizer.load(sys.argv[1]))
    print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("end", ["\n\n", "\n", " "], ids=["documents", "no blank line", "one line"])
def test_memory_stays_flat_at_ten_times_the_text(tmp_path, cache, trained, end):
    paragraph = "The cat drinks milk in the barn. " * 30 + end
    paths = [write(tmp_path / f"{size}.txt", paragraph * 1000 * size) for size in (3, 30)]
    small, large = python(PEAK_HEAP, trained, *paths).lines
    # In kilobytes. The added text alone is 27,000.
    assert large - small < 20_000
