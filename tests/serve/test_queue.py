import asyncio
from threading import Event

import pytest

import bertsmith
from bertsmith.inference.engine import Engine
from bertsmith.inference.loaded import engine_of, predictor_choice
from bertsmith.serve import queue
from bertsmith.serve.queue import Work


@pytest.fixture(scope="module")
def model(trained):
    return bertsmith.load(trained, precision="fp32")


@pytest.fixture
def unhurried(monkeypatch):
    """So that the batches do not depend on this machine's speed."""
    monkeypatch.setattr(queue, "_TURN_SECONDS", 60)
    monkeypatch.setattr(queue, "_ALL_TURNS_SECONDS", 60)


def predicting(model, inputs, task=None):
    return Work(inputs, model.tokenizer).answering(predictor_choice(model, task), lambda _: None)


@pytest.mark.usefixtures("unhurried")
@pytest.mark.parametrize(("patience", "returning", "batches"), [(1e5, 3, [3, 3]), (0.2, 1, [3, 1])])
def test_a_batch_waits_a_while_for_as_many_clients_as_the_last_had(
    model, monkeypatch, patience, returning, batches
):
    monkeypatch.setattr(queue, "_PATIENCE", patience)
    tokens = []
    requests = queue.RequestQueue(engine_of(model), tokens.append)

    async def ask(after):
        await asyncio.sleep(after)
        await requests.run(predicting(model, "[MASK]"), 6)

    async def two_waves():
        first = asyncio.gather(*(ask(0) for _ in range(3)))
        await asyncio.sleep(0.01)
        with requests.working():
            await first
            await asyncio.gather(*(ask(0.05 * number) for number in range(returning)))

    asyncio.run(asyncio.wait_for(two_waves(), 60))
    assert tokens == [3 * texts for texts in batches]


def batches_before_a_small_request(model, monkeypatch, costly):
    """It arrives during the third batch. Counts the later batches that go without it."""
    requests, passes = queue.RequestQueue(engine_of(model), lambda _: None), []
    reached, arrived, read = Event(), Event(), Engine.read

    def noting(engine, parts):
        passes.append([part.job.sides for part in parts])
        if len(passes) == 3:
            reached.set()
            arrived.wait(30)
        read(engine, parts)

    async def run():
        with requests.working():
            others = [asyncio.ensure_future(requests.run(steps, 0)) for steps in costly]
            await asyncio.to_thread(reached.wait, 30)
            small = asyncio.ensure_future(requests.run(predicting(model, "a [MASK]"), 0))
            await asyncio.sleep(0)
            arrived.set()
            await small
            for other in others:
                other.cancel()

    monkeypatch.setattr(Engine, "read", noting)
    asyncio.run(asyncio.wait_for(run(), 60))
    return next(number for number, sides in enumerate(passes) if ["a [MASK]"] in sides) - 3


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
def test_a_small_request_is_in_the_next_batch(model, monkeypatch, inputs, task, clients):
    costly = [predicting(model, inputs, task) for _ in range(clients)]
    assert batches_before_a_small_request(model, monkeypatch, costly) == 0


def test_endless_steps_hold_up_nobody_and_end_when_their_client_leaves(model):
    requests, dropped = queue.RequestQueue(engine_of(model), lambda _: None), Event()

    def endless():
        try:
            while True:
                yield []
        finally:
            dropped.set()

    async def run():
        with requests.working():
            costly = asyncio.ensure_future(requests.run(endless(), 0))
            for _ in range(3):
                await requests.run(predicting(model, "a [MASK]"), 0)
            assert not dropped.is_set()
            costly.cancel()
            await asyncio.wait([costly])
            del costly
            assert await asyncio.to_thread(dropped.wait, 30)

    asyncio.run(asyncio.wait_for(run(), 60))


def test_small_requests_that_fill_every_batch_do_not_starve_a_large_one(model):
    def request(text):
        waiting = queue._Request(predicting(model, text))
        waiting.take_steps(float("inf"))
        return waiting

    large = request("the owl [MASK] " * 100)
    while large.unread:
        left = len(large.unread)
        for _ in range(2):
            _, served = queue._fill_batch([large, *(request("[MASK]") for _ in range(30))], room=64)
            assert len(served) > 10
            if not large.unread:
                break
        assert len(large.unread) < left
