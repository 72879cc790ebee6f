from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, get_ident

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bertsmith
from bertsmith.runtime.workers import run_in_workers, split_evenly
from support.commands import python
from support.outside import needs_fork
from support.samples import story


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def threads_here_and_in_a_new_thread():
    with ThreadPoolExecutor(1) as pool:
        return torch.get_num_threads(), pool.submit(torch.get_num_threads).result()


@given(sizes=st.lists(st.integers(1, 512), min_size=1, max_size=60), workers=st.integers(1, 5))
def test_every_item_is_dealt_once_and_lists_are_even(sizes, workers):
    lists = split_evenly(range(len(sizes)), sizes.__getitem__, workers)
    assert sorted(index for items in lists for index in items) == list(range(len(sizes)))
    loads = [sum(sizes[index] for index in items) for items in lists]
    assert len(lists) in (1, workers)
    assert min(loads) >= 0.85 * max(loads)


@pytest.mark.parametrize(
    ("sizes", "lists"),
    [([100, 200, 100], [[200], [100, 100]]), ([20, 30, 10], [[30, 20, 10]]), ([200, 500], [[500, 200]])],
)
def test_little_or_uneven_work_is_not_divided(sizes, lists):
    assert split_evenly(sizes, int, 2) == lists


def test_workers_run_at_once_on_one_core_each_and_leave_the_thread_count_alone(three_threads):
    together, seen = Barrier(3, timeout=60), []

    def work(_):
        together.wait()
        seen.append(torch.get_num_threads())

    run_in_workers(work, range(6), 3)
    assert seen == [1] * 6
    assert threads_here_and_in_a_new_thread() == (3, 3)


def test_the_error_of_a_worker_reaches_the_caller(three_threads):
    with pytest.raises(ZeroDivisionError):
        run_in_workers(lambda number: 1 / number, [1, 0, 2], 3)
    assert threads_here_and_in_a_new_thread() == (3, 3)


FORK = """
import multiprocessing
from bertsmith.runtime.workers import run_in_workers
run_in_workers(abs, [1, 2], 2)
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.apply_async(run_in_workers, (print, [1], 2)).get(60)
    pool.close()
    pool.join()
"""


@needs_fork
def test_a_forked_child_gets_workers_of_its_own():
    assert python(FORK).json == 1


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int16", "int8"])
def test_workers_give_each_text_the_vector_that_it_has_alone(trained, three_threads, monkeypatch, precision):
    model, texts, readers = bertsmith.load(trained, precision=precision), story(60), set()
    alone = np.stack([model.embed(text) for text in texts])
    encode = bertsmith.Bert.encode
    monkeypatch.setattr(bertsmith.Bert, "encode", lambda *given: readers.add(get_ident()) or encode(*given))
    np.testing.assert_allclose(model.embed(texts), alone, atol=1e-5 if precision == "fp32" else 0.03)
    assert readers
    assert get_ident() not in readers
