"""Reading a corpus in each format."""

import bz2
import gzip
import json
import lzma
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertsmith import InputError
from support.outside import shared
from support.reading import as_windows_csv, documents, texts, warned, warnings
from support.samples import write

FIRST, SECOND = "The ferry leaves the harbour at dawn, rain or shine.", "今天的渡轮因为大雾停航了，请明天再来。"
PAIRS = [["How far is the old harbour?", "About two miles."], ["渡轮几点开？", "早上六点。"]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", f"{FIRST}\n\n{SECOND}\n"),
        ("windows.txt", f"\ufeff{FIRST}\r\n \r\n\r\n\u3000\u3000{SECOND}"),
        ("old-mac.txt", f"{FIRST}\r\r{SECOND}\r"),
        ("wiki_00", f'<doc id="1" title="a">\n{FIRST}\n\n</doc>\n<doc id="2">\n\n{SECOND}\n</doc>\n'),
        (
            "wiki_01",
            "".join(json.dumps({"id": "1", "title": "a", "text": text}) + "\n" for text in (FIRST, SECOND)),
        ),
        ("a.csv", f'id,text\n1,"{FIRST}"\n2,{SECOND}\n'),
        ("excel.CSV", f"sep=;\r\nID; Text \r\n1;{FIRST}\r\n;\r\n2;{SECOND}\r\n"),
        ("titled.csv", f'Ferry notes,\n,\nid,text\n1,"{FIRST}"\n2,{SECOND}\n'),
        ("numbered.tsv", f"1\t{FIRST}\n\n2\t{SECOND}\n"),
    ],
)
@pytest.mark.parametrize(
    ("suffix", "compress"), [("", bytes), (".gz", gzip.compress), (".bz2", bz2.compress), (".xz", lzma.compress)]
)
def test_every_format_gives_the_same_documents(tmp_path, name, content, suffix, compress):
    assert documents(write(tmp_path / (name + suffix), compress(content.encode()))) == [[FIRST], [SECOND]]


def test_a_name_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "~draft.txt", FIRST)
    assert documents("~draft.txt") == [[FIRST]]


def test_a_folder_is_read_in_order_and_a_files_end_closes_a_document(tmp_path, caplog):
    for name, text in {"b/z.txt": "three", "a.txt": "one\ntwo", ".DS_Store": "\0", "c.txt": ""}.items():
        write(tmp_path / name, text)
    assert documents([tmp_path, tmp_path / "a.txt"]) == [["one", "two"], ["three"]]
    assert warned(caplog, "1 file", "no text")
    assert warned(caplog, 1, "hidden")
    assert warned(caplog, "1 file", "more than once")


@pytest.mark.parametrize(
    ("name", "template", "options"),
    [
        ("pairs.txt", "{}\t{}\n{}\t{}\n", {}),
        ("trailing.csv", "{},{},\n{},{},\n", {}),
        ("pairs.tsv", "Question\tAnswer\n{}\t{}\n{}\t{}\n", {}),
        ("wide.csv", "id,q,note,a\n1,{},x,{}\n2,{},y,{}\n", {"text_column": ["Q", "a"]}),
        ("reversed.tsv", "{1}\tx\t{0}\n{3}\ty\t{2}\n", {"text_column": [3, 1]}),
        ("pairs.jsonl", '{{"text": "{0}", "pair": "{1}"}}\n{{"pair": "{3}", "text": "{2}"}}', {}),
    ],
)
def test_ready_made_pairs(tmp_path, name, template, options):
    assert documents(write(tmp_path / name, template.format(*PAIRS[0], *PAIRS[1])), **options) == PAIRS


def test_a_label_beside_an_article_is_not_a_pair(tmp_path):
    path = write(tmp_path / "news.txt", f"体育\t{SECOND * 5}\n财经\t{SECOND * 6}\n")
    assert documents(path) == [[SECOND * 5], [SECOND * 6]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.tsv", "Is it far?\tNot very.\nIs it late?\tA little.\nNo tab here\n", r"p.tsv, line 3: .*missing tab"),
        ("a.tsv", f"{FIRST}\t\n{SECOND}\t\n{FIRST}\tcheck this one again\n", "text_column="),
        ("a.tsv", "Is it far?;Not very.\n" * 3, "(?s)semicolon.*format=.csv"),
        ("p.txt", "Is it far?\\tNot very.\nIs it late?\\tA little.\n", r"p.txt, line 1: .*real tab"),
        ("a.csv", 'text\nfine\n"never closed\nmore\n', r"a.csv, line 3: .*quote"),
        ("a.csv", "id,text\n1,fine\n2,one, two\n", r"a.csv, line 3: 3 columns.* 2"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', r"a.jsonl, line 2: .*JSON"),
        ("a.jsonl", '{"text": "a"}\n{"id": 2}\n', r"a.jsonl, line 2: .*'text'"),
        ("a.jsonl", '{"text": ' + "[" * 100_000, r"a.jsonl, line 1: .*100 levels"),
        ("a.tsv", f"{FIRST}\t{FIRST}\t{FIRST}\n", "(?s)text_column=1.*text_column=2.*text_column=3"),
        ("a.txt", b"fine\n" + SECOND.encode("gbk"), r"a.txt, line 2: .*encoding="),
        ("a.txt", FIRST.encode("utf-16"), r"a.txt, line 1: .*encoding="),
        ("a.txt.gz", gzip.compress(FIRST.encode(), mtime=0)[:-12], r"a.txt.gz"),
        ("a.docx", "PK", "a.docx.*plain text"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_mistake_names_the_file_the_line_and_the_remedy(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        documents(write(tmp_path / name, content))


def test_a_second_tab_is_counted(tmp_path, caplog):
    path = write(tmp_path / "p.tsv", "Is it far?\tNot very.\nIs it late?\tA little.\nIs it cold?\tNo.\tNot yet.\n")
    assert documents(path)[2] == ["Is it cold?", "No."]
    assert len(warnings(caplog)) == 1 and warned(caplog, "1 cell")


@pytest.mark.parametrize("encoding", ["gbk", "utf-16"])
def test_a_named_encoding(tmp_path, encoding):
    assert documents(write(tmp_path / "a.txt", SECOND.encode(encoding)), encoding=encoding) == [[SECOND]]


def test_bare_quotes_in_a_tsv_merge_no_rows(tmp_path):
    path = write(tmp_path / "a.tsv", 'id\ttext\n1\t"so good\n2\the said "no" twice\n3\tover"\n')
    assert documents(path) == [['"so good'], ['he said "no" twice'], ['over"']]


@given(
    cells=st.lists(st.text("ab中,;\t\" '", min_size=1).map(lambda text: f"x{text}x"), min_size=1, max_size=8),
    separator=st.sampled_from(",;\t"),
)
def test_csv_round_trips(tmp_path, cells, separator):
    path = write(tmp_path / "a.csv", as_windows_csv([("id", "text"), *enumerate(cells)], separator))
    assert documents(path) == [[text] for text in cells]


def test_a_line_of_any_length_comes_in_whole_words(tmp_path):
    (fragments,) = documents(write(tmp_path / "a.txt", "harbour " * 50_000))
    assert max(map(len, fragments)) <= 2**17
    assert Counter(word for fragment in fragments for word in fragment.split()) == {"harbour": 50_000}


@pytest.mark.parametrize(
    ("name", "count"),
    [("enwiki/train", 3276), ("zhwiki", 222), ("zh_news", 1000), ("zh_pairs/nlpcc2016.tsv", 14_608)],
)
def test_real_corpora_give_their_published_counts(name, count):
    assert len(documents(shared(name))) == count


@pytest.mark.parametrize("labels", [("体育类新闻", "财经类新闻"), ("arts and leisure", "science and nature")])
def test_a_long_label_that_repeats_is_not_a_pair(tmp_path, labels):
    path = write(tmp_path / "news.tsv", "".join(f"{labels[n % 2]}\t{FIRST} {n}\n" for n in range(6)))
    assert documents(path) == [[f"{FIRST} {n}"] for n in range(6)]


def test_a_question_with_many_answers_is_a_pair(tmp_path):
    path = write(tmp_path / "faq.tsv", "".join(f"When is it?\t{FIRST} {n}\n" for n in range(6)))
    assert documents(path) == [["When is it?", f"{FIRST} {n}"] for n in range(6)]


@pytest.mark.parametrize(
    ("name", "options"),
    [("text", {}), ("text", {"header": True}), ("0", {"header": True}), ("note", {"text_column": "note"})],
)
def test_the_header_over_a_pandas_index_is_not_a_title(tmp_path, name, options):
    path = write(tmp_path / "a.csv", f',{name}\n0,"{FIRST}"\n1,{SECOND}\n')
    assert documents(path, **options) == [[FIRST], [SECOND]]


def test_many_rows_of_one_cell_are_not_titles(tmp_path):
    path = write(tmp_path / "a.tsv", "note\tremark\n" + f"{FIRST}\t\n" * 20 + "Comment\tlate\n")
    assert documents(path, text_column=1, header=True) == [[FIRST]] * 20 + [["Comment"]]


@pytest.mark.parametrize(
    "content", ['text\none\n""\n\ntwo\n', "sep=,\n\nid,text\n1,one\n2,\n3,two\n", "id,text\n1,one\n,\n3,two\n,\n"]
)
def test_an_empty_row_keeps_its_place_unless_it_is_a_blank_line_or_at_the_end(tmp_path, caplog, content):
    assert texts(write(tmp_path / "a.csv", content)) == ["one", "", "two"]
    assert warned(caplog, "empty")


def test_a_typed_tab_is_named_beside_a_typed_newline(tmp_path):
    path = write(tmp_path / "pairs.txt", "Welcome to the \\t the jungle\\n\nI can stay \\t here all night\\n\n")
    with pytest.raises(InputError, match=r"line 1: .*\\t"):
        documents(path, format="pairs", header=False)
