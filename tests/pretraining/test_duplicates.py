import re
from itertools import pairwise
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertsmith.pretraining import corpus as corpus_module
from bertsmith.pretraining.corpus import hold_out
from support.samples import corpus_of, numbered_documents, numbered_tokenizer

TOKENIZER = numbered_tokenizer(30_000)


def tokens_of(part):
    edges = part.corpus.sentence_edges
    return np.concatenate(
        [part.corpus.tokens[edges[a] : edges[b]] for a, b in zip(part.starts, part.ends, strict=True)]
    )


@pytest.mark.parametrize("fraction", [None, 0.2])
@pytest.mark.parametrize("form", ["documents", "one document", "pairs", "short sentences"])
def test_no_duplicate_is_in_both_training_and_validation(caplog, form, fraction):
    shape = {"pairs": [30, 30], "short sentences": [6] * 10}.get(form, [20] * 3)
    texts = numbered_documents([shape] * 30) * 10
    Random(0).shuffle(texts)
    texts = {"one document": ["\n".join(texts)], "pairs": [text.split("\n") for text in texts]}.get(form, texts)
    corpus = corpus_of(texts, TOKENIZER)
    train, held_out = hold_out(corpus, fraction)

    assert set(tokens_of(train)).isdisjoint(tokens_of(held_out))
    assert set(tokens_of(train)) | set(tokens_of(held_out)) == set(corpus.tokens)
    assert held_out.tokens >= 60 and train.tokens >= 0.65 * len(corpus.tokens)
    assert bool(re.search(r"\b270\b.*\b300 documents", caplog.text)) == (form != "one document")
    counts = np.bincount(tokens_of(train), minlength=len(corpus.counts))
    assert (corpus.counts - train.complement().token_counts() == counts).all()


def test_a_common_short_sentence_changes_nothing():
    corpus = corpus_of([f"{text}\nw5 w6" for text in numbered_documents([[20] * 3] * 300)], TOKENIZER)
    train, held_out = hold_out(corpus)
    assert train.tokens + held_out.tokens == len(corpus.tokens)


def test_a_corpus_that_is_one_repeated_text_has_nothing_to_hold_out():
    assert hold_out(corpus_of(numbered_documents([[20] * 3]) * 300, TOKENIZER))[1] is None


@given(
    st.lists(st.lists(st.sampled_from(["w5 w6", "w6 w5", "w5"]), min_size=1, max_size=3), min_size=1, max_size=8)
)
def test_documents_are_counted_as_a_set_counts_them(documents):
    corpus = corpus_of(["\n".join(sentences) for sentences in documents], TOKENIZER)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corpus_module, "_HASH_BATCH_TOKENS", 3)
        assert corpus_module.count_duplicate_documents(corpus) == len(documents) - len(set(map(tuple, documents)))
    singly = [corpus_module.sentence_keys(corpus, a, b)[0] for a, b in pairwise(range(corpus.sentences + 1))]
    assert singly == corpus_module.sentence_keys(corpus, 0, corpus.sentences).tolist()
