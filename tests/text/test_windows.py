from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from bertsmith.text.template import even_cuts, overlapping, paired_cuts, truncate_pair


@given(first=st.integers(0, 60), second=st.integers(0, 60), room=st.integers(0, 80))
def test_truncation_takes_one_token_at_a_time_from_the_longer_text(first, second, room):
    expected = [first, second]
    while sum(expected) > room:
        expected[expected[1] > expected[0]] -= 1
    got = truncate_pair(first, second, room)
    assert sorted(got) == sorted(expected)
    assert got[0] <= first and got[1] <= second


@given(length=st.integers(1, 500), room=st.integers(1, 60))
def test_even_cuts_fit_and_differ_by_at_most_one(length, room):
    sizes = [end - start for start, end in pairwise(even_cuts(7, 7 + length, room))]
    assert sum(sizes) == length
    assert 0 < min(sizes) <= max(sizes) <= min(room, min(sizes) + 1)


@given(length=st.integers(0, 500), room=st.integers(1, 60))
def test_each_token_is_owned_once_by_a_window_that_holds_it(length, room):
    spans = overlapping(length, room)
    assert [index for span in spans for index in span.owned] == list(range(length))
    for span in spans:
        assert 0 <= span.start <= span.owned.start <= span.owned.stop <= span.end <= min(length, span.start + room)


@given(length=st.integers(1, 500), room=st.integers(1, 60))
def test_a_token_has_a_quarter_of_a_window_on_each_side_where_the_text_has_as_much(length, room):
    for span in overlapping(length, room):
        assert span.owned.start - span.start >= min(room // 4, span.owned.start)
        assert span.end - span.owned.stop >= min(room // 4, length - span.owned.stop)


@given(st.lists(st.integers(0, 200), min_size=1, max_size=2), st.integers(2, 40))
def test_paired_cuts_fit_and_leave_no_token_out(lengths, room):
    windows = [
        [range(size)[cut] for size, cut in zip(lengths, cuts, strict=True)] for cuts in paired_cuts(lengths, room)
    ]
    assert max(sum(map(len, window)) for window in windows) <= room
    assert (len(windows) == 1) == (sum(lengths) <= room)
    for side, size in enumerate(lengths):
        assert {token for window in windows for token in window[side]} == set(range(size))
