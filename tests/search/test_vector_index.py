"""The cache of vectors, under interruptions, damage and concurrent writers."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bertsmith import InputError
from bertsmith.search.documents import Documents
from bertsmith.search.vector_index import open_index
from support.samples import write

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture
def small_blocks(monkeypatch):
    for module in ("ranking", "vector_index"):
        monkeypatch.setattr(f"bertsmith.search.{module}.BLOCK_WINDOWS", 4)


def vectors_of(text):
    """A window for each character."""
    return np.array([[ord(character), len(text), 1] for character in text], np.float32)


def indexed(texts, fails_at=None):
    """Indexes the texts, checks their vectors, and returns those texts that had to be embedded."""
    embedded = []

    def embed(missing):
        for text in missing:
            if text == fails_at:
                raise KeyboardInterrupt
            embedded.append(text)
            yield vectors_of(text)

    blocks = list(open_index(Documents.from_texts("texts", texts), "model", 3, embed).blocks())
    assert np.concatenate([block.window_counts for block in blocks]).tolist() == list(map(len, texts))
    np.testing.assert_array_equal(
        np.concatenate([block.vectors for block in blocks]), np.concatenate(list(map(vectors_of, texts)))
    )
    return embedded


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("kept_bytes", [0, 2**20])
def test_a_text_is_embedded_once_whatever_its_position(monkeypatch, kept_bytes):
    monkeypatch.setattr("bertsmith.search.vector_index._MAX_BYTES_IN_MEMORY", kept_bytes)
    assert indexed(["owl", "a", "owl", "a long text"]) == ["owl", "a", "a long text"]
    assert indexed(["a long text", "half \ud83d", "owl", "a", "a"]) == ["half \ud83d"]
    assert indexed(["a"]) == []


@pytest.mark.usefixtures("small_blocks")
def test_an_interrupted_run_keeps_what_it_had_written():
    with pytest.raises(KeyboardInterrupt):
        indexed(["owl", "cat", "dog", "hen"], fails_at="hen")
    assert indexed(["owl", "cat", "dog", "hen"]) == ["dog", "hen"]


@pytest.mark.parametrize(
    ("file", "change", "lost"),
    [("vectors", -1, ["cat"]), ("vectors", 7, []), ("texts", -1, ["cat"]), ("texts", 48, []), ("texts", 5, [])],
)
def test_a_file_that_a_crash_cut_or_padded_costs_only_its_end(cache, file, change, lost):
    indexed(["owl", "cat"])
    (path,) = cache.glob(f"vectors-*/{file}")
    with path.open("r+b") as opened:
        opened.truncate(path.stat().st_size + change)
    assert indexed(["owl", "cat", "hen"]) == [*lost, "hen"]
    assert indexed(["hen", "cat"]) == []


@pytest.mark.parametrize("file", ["vectors", "texts"])
def test_any_flipped_bit_costs_one_text(cache, file):
    indexed(["o", "ca"])
    (folder,) = cache.glob("vectors-*")
    sound = {name: (folder / name).read_bytes() for name in ("vectors", "texts")}
    for bit in range(8 * len(sound[file])):
        for name, content in sound.items():
            flipped = int.from_bytes(content, "little") ^ (name == file) << bit
            (folder / name).write_bytes(flipped.to_bytes(len(content), "little"))
        assert len(indexed(["o", "ca"])) == 1
    assert indexed(["o", "ca"]) == []


def test_an_entry_that_has_outgrown_the_cache_on_old_texts_starts_anew(cache, monkeypatch):
    monkeypatch.setenv("BERTSMITH_CACHE_GB", "0.000001")
    texts = [f"text {number}" for number in range(20)]
    indexed(texts)
    assert indexed(texts) == []
    assert indexed(["owl"]) == ["owl"]
    assert sum(path.stat().st_size for path in cache.glob("*/[a-z]*")) < 100


def test_concurrent_writers_embed_each_text_once():
    texts = [f"text {number}" for number in range(200)]
    with ThreadPoolExecutor(4) as pool:
        embedded = list(pool.map(indexed, [texts[start:] for start in (150, 100, 50, 0)]))
    assert sorted(text for own in embedded for text in own) == sorted(texts)


def test_a_cache_that_cannot_be_written_is_named(cache):
    shutil.rmtree(cache, ignore_errors=True)
    write(cache, "a file")
    with pytest.raises(InputError, match="BERTSMITH_CACHE"):
        indexed(["owl"])
