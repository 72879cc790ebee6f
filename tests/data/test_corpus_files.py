"""Corpora as people have them: damaged, packed, wrapped, and among other files."""

import io
import json
import tarfile
import textwrap
import zipfile

import pytest

from bertsmith import InputError
from bertsmith.files.lines import zstd
from support.outside import shared
from support.reading import documents, warned
from support.samples import write

ENGLISH = (
    "The ferry leaves the old harbour at dawn, whether it rains or shines, and few people are there to see it go. "
    "Its captain has made the crossing for thirty years. He knows every rock between the two islands by a name "
    "that he gave it himself, and he greets them all. Nobody has ever heard one of them answer."
)
CHINESE = (
    "今天的渡轮因为大雾停航了，码头上的人只好各自回家去等消息。船长说明天一早多半能开，可是谁也不敢把话说满。" * 3
)


def paragraphs(path, **options):
    return [paragraph for document in documents(path, **options) for paragraph in document]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", b"fine\n" * 200 + b"caf\xe9 \xe5\x8c\x97\n"),
        ("a.csv", b"id,text\n1,caf\xe9 \xe5\x8c\x97\n"),
        ("a.tsv", b"id\ttext\n1\tcaf\xe9 \xe5\x8c\x97\n"),
        ("a.jsonl", b'{"text": "caf\xe9 \xe5\x8c\x97"}\n'),
        ("a.json", b'[{"text": "caf\xe9 \xe5\x8c\x97"}]'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_stray_byte_is_refused_or_replaced(tmp_path, name, content):
    path = write(tmp_path / name, content)
    with pytest.raises(InputError, match=r"line \d+: .*encoding.errors.{1,2}replace"):
        paragraphs(path)
    assert paragraphs(path, encoding_errors="replace")[-1] == "caf\ufffd 北"


def test_a_picture_in_a_folder_is_counted_and_a_named_one_is_refused(tmp_path, caplog):
    for name in ("logo.PNG", "index.db", "b/scan.pdf"):
        write(tmp_path / name, b"\x89\0\0")
    write(tmp_path / "a.txt", "one")
    assert paragraphs(tmp_path) == ["one"]
    assert warned(caplog, "3 files", ".png", ".db", ".pdf")
    with pytest.raises(InputError, match=r"logo.PNG: \.png"):
        paragraphs(tmp_path / "logo.PNG")


def test_zstandard_in_several_frames_and_cut_short(tmp_path):
    packed = zstd.compress(b'{"text": "one"}\n') + zstd.compress(b'{"text": "two"}\n')
    assert paragraphs(write(tmp_path / "a.jsonl.zst", packed)) == ["one", "two"]
    with pytest.raises(InputError, match=r"a\.jsonl\.zst"):
        paragraphs(write(tmp_path / "a.jsonl.zst", packed[:-3]))


def archive_of(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_an_archive_is_read_as_a_folder(tmp_path, caplog, monkeypatch, name):
    monkeypatch.setenv("BERTSMITH_CACHE", str(tmp_path / "cache"))
    files = {"b/2.csv": b"id,text\n1,two\n", "a/1.txt": b"one", "logo.png": b"\0", "../../../out.txt": b"out"}
    path = archive_of(tmp_path / name, files)
    assert paragraphs(path) == ["one", "two"]
    assert warned(caplog, 1, path)
    assert not list(tmp_path.rglob("out.txt"))

    next(tmp_path.rglob("1.txt")).unlink()
    assert paragraphs(path) == ["one", "two"]
    with pytest.raises(InputError, match=name):
        paragraphs(write(path, path.read_bytes()[:60]))


def test_an_archive_may_not_unpack_to_any_size(tmp_path, monkeypatch):
    monkeypatch.setattr("bertsmith.files.archives.MAX_UNPACKED_BYTES", 2**20)
    with pytest.raises(InputError, match="1 MB"):
        paragraphs(archive_of(tmp_path / "a.zip", {"a.txt": b"a" * 2**21}))


@pytest.mark.parametrize("width", [40, 70, 100])
@pytest.mark.parametrize("text", [ENGLISH, CHINESE], ids=["English", "Chinese"])
def test_wrapped_lines_are_joined(tmp_path, caplog, text, width):
    wrapped = textwrap.fill(text, width if text.isascii() else width // 2)
    book = f"Chapter one\n{wrapped}\n\n{wrapped}\n"
    path = write(tmp_path / "a.txt", book)
    assert paragraphs(path) == ["Chapter one", text, text]
    assert warned(caplog, "wrapped")
    assert paragraphs(write(tmp_path / "a.jsonl", json.dumps({"text": book}))) == ["Chapter one", text, text]

    lines = [line for line in book.splitlines() if line]
    assert paragraphs(path, format="text") == lines


@pytest.mark.parametrize("stop", [".", ""])
def test_a_sentence_a_line_is_not_wrapped_text(tmp_path, stop):
    lines = [f"the ferry number {number} leaves the old harbour at dawn{stop}" for number in range(50)]
    assert paragraphs(write(tmp_path / "a.txt", "\n".join(lines))) == lines


@pytest.mark.parametrize("name", ["zh_novels", "zhwiki", "enwiki/valid", "trec/TREC.test.all"])
def test_real_corpora_that_are_not_wrapped_stay_as_they_are(name, caplog):
    assert paragraphs(shared(name))
    assert not warned(caplog, "wrapped")


def test_a_web_page_is_its_text(tmp_path):
    page = "<!DOCTYPE html><title>Ferries</title><style>p{}</style>"
    page += "<p>The <b>fer</b>ry &amp;\n I<script>go()</script><p>Late."
    for name in ("a.html", "saved.txt"):
        assert documents(write(tmp_path / name, page)) == [["Ferries", "The ferry & I", "Late."]]
    assert "<style>" in documents(tmp_path / "a.html", format="text")[0][0]
