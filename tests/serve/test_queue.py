import asyncio

import pytest

import bertsmith
from bertsmith.serve import queue
from bertsmith.workflows.model import engine_of, predictor_choice


@pytest.mark.parametrize(("patience", "returning", "batches"), [(1e5, 3, [3, 3]), (0.2, 1, [3, 1])])
def test_a_batch_waits_a_while_for_as_many_clients_as_the_last_had(
    trained, monkeypatch, patience, returning, batches
):
    monkeypatch.setattr(queue, "_PATIENCE", patience)
    model, tokens = bertsmith.load(trained), []
    requests = queue.RequestQueue(engine_of(model), tokens.append)

    async def ask(after):
        await asyncio.sleep(after)
        await requests.ask([["[MASK]"]], predictor_choice(model, None))

    async def two_waves():
        first = asyncio.gather(*(ask(0) for _ in range(3)))
        await asyncio.sleep(0.01)
        with requests.working():
            await first
            await asyncio.gather(*(ask(0.05 * number) for number in range(returning)))

    asyncio.run(asyncio.wait_for(two_waves(), 60))
    assert tokens == [3 * texts for texts in batches]
