import os
import stat
import subprocess
import sys

import pytest

from bertsmith import InputError
from bertsmith.files.cache import cached, find_entry, store_entry
from support.commands import call
from support.outside import needs_posix_files
from support.samples import write

pytestmark = pytest.mark.usefixtures("cache")


def filled(content=b"x" * 1000):
    return lambda folder: write(folder / "inner" / "data", content)


def is_built(key, sources=()):
    """Whether the entry had to be built."""
    built = []
    entry = cached("tokens", key, lambda folder: built.append(filled()(folder)), sources)
    assert (entry / "inner/data").read_bytes() == b"x" * 1000
    return bool(built)


def limit(monkeypatch, size):
    monkeypatch.setenv("BERTSMITH_CACHE_GB", f"{size / 1e9:.9f}")


@needs_posix_files
def test_other_users_cannot_read_the_cache(cache):
    is_built("a")
    store_entry("rows", "a", filled())
    for path in (cache, *cache.iterdir(), *filter(os.path.isfile, cache.rglob("*"))):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


@pytest.mark.parametrize("name", ["inner/data", ".manifest"])
@pytest.mark.parametrize("damage", [lambda old: bytes([old[0] ^ 1]) + old[1:], lambda old: old[:-1], None])
def test_a_damaged_entry_is_rebuilt_or_reported_absent(cache, name, damage):
    is_built("a")
    store_entry("rows", "a", filled())
    assert not is_built("a") and find_entry("rows", "a")
    for path in cache.glob(f"*/{name}"):
        path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert find_entry("rows", "a") is None
    assert is_built("a") and not is_built("a")


def test_a_stored_entry_is_replaced_atomically():
    assert find_entry("rows", "a") is None
    store_entry("rows", "a", filled(b"old"))
    store_entry("rows", "a", filled(b"new"))
    with pytest.raises(ZeroDivisionError):
        store_entry("rows", "a", lambda folder: (filled(b"half")(folder), 1 / 0))
    assert (find_entry("rows", "a") / "inner" / "data").read_bytes() == b"new"


def test_eviction_is_by_last_use_and_spares_entries_that_cannot_be_rebuilt(cache, monkeypatch):
    limit(monkeypatch, 3000)
    store_entry("rows", "a", filled())
    is_built("first")
    is_built("second")
    for mark in cache.glob("*/.in-use"):
        os.utime(mark, (0, 0))
    assert not is_built("first")
    is_built("third")
    assert (is_built("first"), is_built("third"), is_built("second")) == (False, False, True)
    large = cached("tokens", "large", filled(b"x" * 5000))
    assert sorted(cache.iterdir()) == [find_entry("rows", "a"), large.folder]
    limit(monkeypatch, 500)
    is_built("first")
    assert find_entry("rows", "a") is None


HOLDER = """
from bertsmith.files.cache import cached
entry = cached("tokens", "held", lambda folder: (folder / "data").write_text("in use"))
print(flush=True)
input()
print((entry / "data").read_text())
"""


def test_an_entry_that_another_process_uses_is_neither_evicted_nor_cleared(monkeypatch):
    with subprocess.Popen([sys.executable, "-c", HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        limit(monkeypatch, 0)
        is_built("a")
        assert "in use" in call("cache", "--clear").out
        assert holder.communicate(b"\n")[0].strip() == b"in use"
    assert call("cache", "--clear", "--json").json["removed"] == {"entries": 1, "bytes": 6, "lost": 0}


@pytest.mark.parametrize("files", [1, 1001])
def test_an_entry_survives_renaming_its_source_but_not_deleting_it(tmp_path, files):
    sources = [write(tmp_path / "old" / f"{number}.txt", "text") for number in range(files)]
    is_built("a", sources)
    (tmp_path / "old").rename(tmp_path / "new")
    os.utime(tmp_path / "new", (0, 0))
    sources = [tmp_path / "new" / path.name for path in sources]
    assert not is_built("a", sources)
    assert call("cache", "--json").json["entries"] == 1
    sources[0].unlink()
    assert call("cache", "--json").json["entries"] == 0


def test_clearing_reports_what_is_lost_and_deletes_only_cache_entries(cache, tmp_path):
    is_built("a")
    store_entry("rows", "a", filled(b"hashes"))
    theirs = [write(cache / name, "mine") for name in ("a.lock", "tokens-mine/data", f"model-{'0' * 32}/weights")]
    shown = call("cache", "--json").json
    assert shown["kinds"] == {"rows": {"entries": 1, "bytes": 6}, "tokens": {"entries": 1, "bytes": 1000}}
    assert (shown["folder"], shown["bytes"], shown["limit"]) == (str(cache), 1006, 20 * 10**9)
    store_entry("lexical", "a", filled())
    write(cache / f"documents-{'0' * 16}-{'0' * 32}" / "sizes.json", "{}")  # of an earlier release
    assert "1 model" in call("cache", "--clear").out
    assert sorted(filter(os.path.isfile, cache.rglob("*"))) == sorted(theirs)


def test_a_cache_that_does_not_exist_is_empty_and_stays_absent(cache):
    assert call("cache", "--clear", "--json").json["entries"] == 0 and not cache.exists()


def test_a_limit_that_is_not_a_number_is_refused(monkeypatch):
    monkeypatch.setenv("BERTSMITH_CACHE_GB", "lots")
    with pytest.raises(InputError, match=r"BERTSMITH_CACHE_GB .*'lots'"):
        is_built("a")
