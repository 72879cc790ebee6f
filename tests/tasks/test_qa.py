import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertsmith.labels import Answer
from bertsmith.tasks import qa
from support.oracle import untrained_task
from support.tasks import training_examples, windows_of

TOKENS = (*"他在北京她也哪，。？wq", "os", "##lo")


def examples_of(task, question, context, *answers):
    return training_examples(task, (question, context), answers)[0]


def test_the_target_is_the_mention_at_the_offset():
    (example,) = examples_of(untrained_task("qa", TOKENS), "哪？", "他在北京，她也在北京。", Answer("北京", 8))
    assert [example.windows[0].offsets[row - 1] for row in example.target] == [(8, 9), (9, 10)]


@given(st.integers(0, 60), st.integers(0, 200), st.integers(0, 200))
def test_any_answer_is_encoded_and_decoded_beside_any_question(question_words, before, after):
    task, question = untrained_task("qa", TOKENS, length=24), "北京 " + "q " * question_words
    context = "w " * before + "北京" + " w" * after
    examples = examples_of(task, question, context, Answer("北京", 2 * before))
    assert examples and all(len(example.windows[0].ids) <= 24 for example in examples)
    windows, readings = [example.windows[0] for example in examples], []
    assert len({place for window in windows for place in window.offsets}) == before + 2 + after
    for (window,), target, *_ in examples:
        readings.append(np.zeros((len(window.rows), 2)))
        readings[-1][target, [0, 1]] = 9
    answer = task.decode([question, context], windows, readings)
    assert (answer["answer"], answer["start"], answer["end"]) == ("北京", 2 * before, 2 * before + 2)


@pytest.mark.parametrize(("may_abstain", "expected"), [(True, None), (False, "Oslo")])
def test_no_answer_only_where_it_was_trained_and_never_half_a_word(may_abstain, expected):
    task, sides = untrained_task("qa", TOKENS, may_abstain=may_abstain), ["q", "w Oslo"]
    windows = windows_of(task, *sides)
    # The rows are [CLS], w, os and ##lo.
    logits = np.array([[9.0, 9], [0, 0], [3, 5], [4, 2]])
    assert task.decode(sides, windows, [logits])["answer"] == expected


def test_an_empty_context_has_no_answer():
    task = untrained_task("qa", TOKENS, may_abstain=False)
    windows = windows_of(task, "q", "")
    assert task.decode(["q", ""], windows, [np.zeros((1, 2))])["answer"] is None


@pytest.mark.parametrize(
    ("guess", "answers", "expected"),
    [
        ("The U.S. Navy!", ["army", "US  navy"], (1, 1)),
        ("navy us", ["US navy"], (0, 1)),  # a bag, not a run
        ("cat cat dog", ["a cat"], (0, 1 / 2)),
        ("theatre", ["atre"], (0, 0)),
        ("", ["cat", "the"], (0, 0)),
        ("", [], (1, 1)),
        ("cat", [], (0, 0)),
    ],
)
def test_english_scores(guess, answers, expected):
    assert qa.squad_scores(guess, answers) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("guess", "answers", "expected"),
    [
        ("北京大学", ["北京"], (0, 2 / 3)),
        ("《北京》", ["上海", "北京。"], (1, 1)),
        ("北大京", ["北京"], (0, 2 / 5)),  # a run, not a bag
        ("2008年", ["2008年8月"], (0, 2 / 3)),
        ("Koei Tecmo公司", ["tecmo"], (0, 2 / 5)),
        ("", [], (1, 1)),
        ("北京", [], (0, 0)),
    ],
)
def test_chinese_scores(guess, answers, expected):
    assert qa.cmrc_scores(guess, answers) == pytest.approx(expected)
