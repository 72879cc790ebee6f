"""Tag schemes, against `seqeval`."""

from itertools import accumulate, pairwise

from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics.sequence_labeling import get_entities
from seqeval.scheme import BILOU, IOB2, IOBES, Entities

from bertsmith.labels import Entity, entities_of, tag_set, tags_of
from support.reading import dry_run
from support.samples import write

any_tags = st.lists(st.sampled_from(tag_set("XY", "BIES")), max_size=12)


@given(any_tags)
def test_any_sequence_is_chunked_as_seqeval_does(tags):
    assert entities_of(tags) == [(start, last + 1, label) for label, start, last in get_entities(tags)]


@given(any_tags, st.sampled_from(["BIIB", "BIES", "BMES", "BILU"]))
def test_entities_survive_every_scheme(tags, scheme):
    entities = entities_of(tags)
    assert entities_of(tags_of(entities, len(tags), scheme)) == entities


@st.composite
def annotated(draw):
    """Words, and entities on them that do not overlap."""
    runs = draw(st.lists(st.tuples(st.integers(1, 4), st.sampled_from([None, "X", "Y-Z"])), min_size=1, max_size=6))
    edges = list(accumulate((size for size, _ in runs), initial=0))
    entities = [Entity(*span, label) for span, (_, label) in zip(pairwise(edges), runs, strict=True) if label]
    return draw(
        st.lists(st.text('aé中😀,"', min_size=1, max_size=3), min_size=edges[-1], max_size=edges[-1])
    ), entities


@given(annotated(), st.sampled_from([("BIIB", IOB2), ("BIES", IOBES), ("BILU", BILOU)]))
def test_the_tags_that_we_write_pass_seqevals_strict_reading(sentence, schemes):
    (words, entities), (ours, theirs) = sentence, schemes
    (found,) = Entities([tags_of(entities, len(words), ours)], theirs).entities
    assert [(entity.start, entity.end, entity.tag) for entity in found] == entities


@given(annotated(), st.sampled_from(["BIIB", "BIES", "BMES", "BILU"]), st.sampled_from(" \t"))
def test_a_conll_file_gives_offsets_that_quote_its_entities(tmp_path, sentence, scheme, gap):
    words, entities = sentence
    lines = map(gap.join, zip(words, tags_of(entities, len(words), scheme), strict=True))
    (example,) = dry_run(write(tmp_path / "a.conll", "\n".join(lines)), "tag")["examples"]
    text = example["text"]
    quoted = [
        (text[found["start"] : found["end"]].replace(" ", ""), found["label"]) for found in example["entities"]
    ]
    assert quoted == [("".join(words[start:end]), label) for start, end, label in entities]
