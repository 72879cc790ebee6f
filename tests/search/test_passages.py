"""Cutting files into passages, and where a hit says that it is."""

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bertsmith
from bertsmith.options import ReadOptions
from bertsmith.search.passages import cut_passages, read_passages, text_blocks
from support.commands import call
from support.samples import write
from support.sbert import save_encoder

OWL, CAT, HEN = (f"The {words} in the barn in the valley." for words in ("owl hunts mice", "cat", "hen lays eggs"))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder") / "model")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.md",
            f"# Farm\n\n{OWL}\n{CAT}\n\n## Hens ##\n{HEN}\n\n## Bees\n# Other\nRun:\n\n```\n# no\n\nheading\n```\n",
            [
                (f"{OWL}\n{CAT}", 3, ("Farm",)),
                (HEN, 7, ("Farm", "Hens")),
                ("Bees", 9, ("Farm", "Bees")),
                ("Run:\n```\n# no\n\nheading\n```", 11, ("Other",)),
            ],
        ),
        (
            "a.rst",
            f"====\r\nFarm\r\n====\r\n\r\nOwls\r\n~~~~\r\n{OWL}\r\n\r\nCats\r\n~~~~\r\n\r\n{CAT}",
            [(OWL, 7, ("Farm", "Owls")), (CAT, 12, ("Farm", "Cats"))],
        ),
        (
            "page",
            f"<html><h1>Farm</h1>\n<script>x</script><p>\n{OWL}</p>\n<h2><b>Big</b> cats</h2><p>{CAT}",
            [(OWL, 3, ("Farm",)), (CAT, 4, ("Farm", "Big cats"))],
        ),
        ("faq.txt", f"{OWL}\n# of cats in the barn?\n", [(OWL, 1, ()), ("# of cats in the barn?", 2, ())]),
        (
            "novel.txt",
            f"第一回 宴桃园\n{'话说天下大势。' * 40}\n{'分久必合。' * 10}\n第二回 张翼德\n且说董卓。",
            [
                ("话说天下大势。" * 40, 2, ("第一回 宴桃园",)),
                ("分久必合。" * 10, 3, ("第一回 宴桃园",)),
                ("且说董卓。", 5, ("第二回 张翼德",)),
            ],
        ),
    ],
)
def test_a_file_is_cut_at_its_headings_and_paragraphs(tmp_path, name, content, expected):
    assert list(read_passages(write(tmp_path / name, content), ReadOptions())) == expected


@given(
    st.lists(
        st.sampled_from(["", "# {}", "## {}", "{}", "{}:", "---", "===", "```", "{} " + OWL * 20]), max_size=25
    )
)
def test_no_word_is_lost_and_each_passage_starts_on_its_line(forms):
    lines = [form.format(f"w{number}w") for number, form in enumerate(forms)]
    passages = list(cut_passages(text_blocks(lines)))
    kept = " ".join(" ".join([*passage.headings, passage.text]) for passage in passages)
    assert all(f"w{number}w" in kept for number, form in enumerate(forms) if "{}" in form)
    assert all(passage.text.split("\n")[0] in lines[passage.line - 1] for passage in passages)


def test_a_hit_in_a_folder_has_its_file_heading_and_line(encoder, tmp_path):
    farm = write(tmp_path / "docs" / "farm.md", f"# village\n\n{OWL}\n\n## meadow\n\n{CAT}\n")
    notes = write(tmp_path / "docs" / "more" / "notes.txt", f"\n{HEN}\n")
    table = write(tmp_path / "docs" / "table.csv", "text,id\nthe dog buries bones,7\n")
    hits = bertsmith.load(encoder).search("meadow", tmp_path / "docs")["hits"]
    assert {hit["text"]: (hit["fields"]["file"], hit.get("heading"), hit.get("line")) for hit in hits} == {
        OWL: (str(farm), "village", 3),
        CAT: (str(farm), "meadow", 7),
        HEN: (str(notes), None, 2),
        "the dog buries bones": (str(table), None, None),
    }
    assert all((hit["start"], hit["end"]) == (0, len(hit["text"])) for hit in hits)

    command = ["search", encoder, tmp_path / "docs", "meadow", "--method", "bm25"]
    assert f"line 7  {CAT}" in call(*command).out and call(*command, "-o", tmp_path / "hits.csv").code == 0
    with (tmp_path / "hits.csv").open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["hit_file"], row["hit_heading"], row["hit_line"]) == (str(farm), "meadow", "7")


@pytest.mark.parametrize(
    ("content", "options", "lines"),
    [
        ("cat\nmilk\n\nowl\n", {"format": "text"}, [1, 2, 4]),
        ("\ncat\nmilk\n\n\nowl\n", {"format": "paragraphs"}, [2, 6]),
        ('<doc id="1">\ncat\n\nmilk\n</doc>\n<doc id="2">\nowl\n</doc>\n', {}, [2, 7]),
    ],
)
def test_a_hit_in_one_text_file_has_its_line(encoder, tmp_path, content, options, lines):
    hits = bertsmith.load(encoder).search("cat", write(tmp_path / "a.txt", content), **options)["hits"]
    assert sorted(hit["line"] for hit in hits) == lines
