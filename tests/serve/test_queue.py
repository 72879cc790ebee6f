"""How the queue shares batches and time among requests."""

import asyncio
from threading import Event, Semaphore

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

import bertsmith
from bertsmith.inference.engine import Engine
from bertsmith.model import loaded_model
from bertsmith.serve import queue
from bertsmith.tasks.tag import Viterbi
from support.tasks import windows_of


@pytest.fixture(scope="module")
def model(trained):
    return loaded_model(bertsmith.load(trained, precision="fp32"))


@pytest.fixture
def requests(model):
    return queue.RequestQueue(model.engine, CollectorRegistry())


@pytest.fixture
def unhurried(monkeypatch):
    """So that the batches do not depend on this machine's speed."""
    monkeypatch.setattr(queue, "_TURN_SECONDS", 60)
    monkeypatch.setattr(queue, "_ALL_TURNS_SECONDS", 60)


def predicting(model, inputs, task=None):
    """The arguments of `RequestQueue.run`."""
    work = queue.Work(inputs, model.tokenizer)
    return work, work.predict(model.chooser(task), lambda _: None)


def run(coroutine):
    asyncio.run(asyncio.wait_for(coroutine, 60))


@pytest.mark.usefixtures("unhurried")
@pytest.mark.parametrize(("patience", "returning", "batches"), [(1e5, 3, [3, 3]), (0.2, 1, [3, 1])])
def test_a_batch_waits_a_while_for_as_many_clients_as_the_last_had(
    model, requests, monkeypatch, patience, returning, batches
):
    sizes, run_passes = [], Engine.run_passes
    monkeypatch.setattr(queue, "_MAX_WAIT_FRACTION", patience)
    monkeypatch.setattr(
        Engine, "run_passes", lambda engine, batch: sizes.append(len(batch)) or run_passes(engine, batch)
    )

    async def ask(after):
        await asyncio.sleep(after)
        await requests.run(*predicting(model, "[MASK]"))

    async def two_waves():
        first = asyncio.gather(*(ask(0) for _ in range(3)))
        await asyncio.sleep(0.01)
        async with requests.lifespan():
            await first
            await asyncio.gather(*(ask(0.05 * number) for number in range(returning)))

    run(two_waves())
    assert sizes == batches


@pytest.mark.usefixtures("unhurried")
@pytest.mark.parametrize(
    ("inputs", "task", "clients"),
    [
        (("the " + "[MASK] " * 8) * 16, "fill", 1),
        ("the owl " * 500, "likelihood", 1),
        (["the owl " * 14 + "[MASK]"] * 20, "fill", 200),
    ],
    ids=["beam search", "likelihood", "many clients"],
)
def test_a_small_request_is_in_the_next_batch(model, requests, monkeypatch, inputs, task, clients):
    """It arrives during the third batch."""
    has_small, reached, arrived, run_passes = [], Event(), Event(), Engine.run_passes

    def recording(engine, batch):
        has_small.append(any(len(each.window.ids) == 3 for each in batch))
        if len(has_small) == 3:
            reached.set()
            arrived.wait(30)
        run_passes(engine, batch)

    async def ask():
        async with requests.lifespan():
            others = [asyncio.ensure_future(requests.run(*predicting(model, inputs, task))) for _ in range(clients)]
            await asyncio.to_thread(reached.wait, 30)
            small = asyncio.ensure_future(requests.run(*predicting(model, "[MASK]")))
            await asyncio.sleep(0)
            arrived.set()
            await small
            for other in others:
                other.cancel()

    monkeypatch.setattr(Engine, "run_passes", recording)
    run(ask())
    assert has_small.index(True) == 3


@pytest.mark.parametrize("words", [2, 1200])
def test_endless_decodings_hold_up_nobody_and_end_when_their_clients_leave(tuned, monkeypatch, words):
    tagger = loaded_model(bertsmith.load(tuned("tag")))
    requests = queue.RequestQueue(tagger.engine, CollectorRegistry())
    started, ended, best_path = Semaphore(0), Semaphore(0), Viterbi.best_path

    def endless(viterbi, logits):
        if len(logits) == words:
            return (yield from best_path(viterbi, logits))
        started.release()
        try:
            while True:
                yield []
        finally:
            ended.release()

    async def ask():
        async with requests.lifespan():
            costly = [asyncio.ensure_future(requests.run(*predicting(tagger, "owl " * 1500))) for _ in range(4)]
            for _ in range(4):
                assert await asyncio.to_thread(started.acquire, timeout=30)
            await requests.run(*predicting(tagger, "owl " * words))
            assert not any(map(asyncio.Task.done, costly))
            await asyncio.wait([task for task in costly if task.cancel()])
            costly.clear()
            for _ in range(4):
                assert await asyncio.to_thread(ended.acquire, timeout=30)

    monkeypatch.setattr(Viterbi, "best_path", endless)
    run(ask())


def test_a_tagger_pauses_at_every_word_of_a_path_that_needs_a_search(tuned):
    task, text = loaded_model(bertsmith.load(tuned("tag"))).task(), "owl " * 300
    windows = windows_of(task, text)
    # No entity can open with I-, so every word is a fault.
    inside = np.eye(len(task.settings.labels))[[task.label_ids["I-WHERE"], task.label_ids["I-WHO"]]]
    outputs = [inside[np.arange(len(window.rows)) % 2] for window in windows]
    assert len(list(task.decode_in_steps([text], windows, outputs))) >= 300


def test_endless_steps_hold_up_nobody_and_end_when_their_client_leaves(model, requests):
    dropped = Event()

    def endless():
        try:
            while True:
                yield []
        finally:
            dropped.set()

    async def ask():
        async with requests.lifespan():
            costly = asyncio.ensure_future(requests.run(queue.Work([], model.tokenizer), endless()))
            for _ in range(3):
                await requests.run(*predicting(model, "a [MASK]"))
            assert not dropped.is_set()
            costly.cancel()
            await asyncio.wait([costly])
            del costly
            assert await asyncio.to_thread(dropped.wait, 30)

    run(ask())


def test_small_requests_that_fill_every_batch_do_not_starve_a_large_one(model):
    def request(text):
        waiting = queue._Request(predicting(model, text)[1])
        waiting.take_steps(float("inf"))
        return waiting

    large = request("the owl [MASK] " * 100)
    while large.pending:
        left = len(large.pending)
        for _ in range(2):
            _, served = queue._fill_batch([large, *(request("[MASK]") for _ in range(30))], room=64)
            assert len(served) > 10
            if not large.pending:
                break
        assert len(large.pending) < left
