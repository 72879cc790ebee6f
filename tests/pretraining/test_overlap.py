import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bertsmith
from bertsmith.nn.batch import pack
from bertsmith.pretraining.objective import OverlapLoss
from support.samples import story
from support.training import interrupted_after

# The special tokens never occur. Those under 10 make most of the text, and the others are rare.
COUNTS = np.array([0] * 5 + [1_000_000] * 5 + [1] * 100)
CLS, SEP, MASK = 2, 3, 4
ITSELF, BEFORE, AFTER, NEARBY, OWN_TEXT, OTHER_TEXT = range(6)
# A token's weight is exp(1.5 rarity), and rarity runs from -1.5 to 0.5.
COMMON, RARE = math.exp(-2.25), math.exp(0.75)
MATCHING = {"layers": 2, "hidden": 64, "heads": 2, "max_length": 32, "batch_tokens": 256, "precision": "fp32"}
texts = st.lists(st.integers(4, 14), min_size=1, max_size=20)


def loss_with(weight=1.0, hidden=32):
    return OverlapLoss(COUNTS, hidden, weight, torch.device("cpu"))


def pairs(*texts):
    ids = [np.array([CLS, *first, SEP, *second, SEP]) for first, second in texts]
    return pack(ids, [len(first) + 2 for first, _ in texts])


def targets_of(batch):
    return loss_with().targets(batch, np.arange(len(batch.ids)))


def test_the_targets_of_a_pair_by_hand():
    targets = targets_of(pairs(([20, 21, 5], [5, 20])))
    assert targets[:, ITSELF].tolist() == [0, 1, 0, 1, 0, 1, 1, 0]
    first = (RARE + COMMON) / (2 * RARE + 3 * COMMON)
    second = (RARE + COMMON) / (RARE + 2 * COMMON)
    assert targets[0, [OWN_TEXT, OTHER_TEXT]] == pytest.approx([first, second], abs=2e-3)
    assert targets[6, [OWN_TEXT, OTHER_TEXT]] == pytest.approx([second, first], abs=2e-3)
    # Before token 21 stand the shared 20, and then [CLS]. After it stand the shared 5, and then [SEP].
    fading = math.exp(-0.5)
    expected = [RARE / (RARE + fading * COMMON), 1 / (1 + fading)]
    assert targets[2, [BEFORE, AFTER]] == pytest.approx(expected, abs=1e-2)


def test_masks_and_repeats_within_a_text_are_not_shared():
    assert not targets_of(pairs(([20, 20, MASK], [MASK, 21]))).any()


@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=4))
def test_a_pair_is_not_affected_by_its_batch(batch):
    together = targets_of(pairs(*batch))
    alone = np.concatenate([targets_of(pairs(pair)) for pair in batch])
    assert together == pytest.approx(alone)
    assert 0 <= together.min() <= together.max() <= 1


def test_the_sample_has_only_tokens_of_pairs_and_always_their_cls():
    single, pair = np.arange(20, 52), np.arange(20, 55)
    batch = pack([single, pair, single], [32, 10, 32])
    assert (loss_with().sample_rows(batch) - 32).tolist() == [0, 5, 13, 21, 29]


def test_the_loss_is_the_weighted_squared_error_for_every_eighth_token():
    batch = pairs(([20], [21]))
    # The 6 cosines from the 16th on are read. The first has the length 1 here, and nothing is shared.
    vector = torch.tensor([[math.cos(math.pi * 16 * (index + 0.5) / 32) / 4 for index in range(32)]])
    assert loss_with(0.5)(3 * vector, batch, np.array([1])).item() == pytest.approx(0.5 * 8 * 9)


def stored_weight(folder):
    return json.loads((folder / "bertsmith.json").read_text(encoding="utf-8"))["settings"]["overlap_weight"]


@pytest.mark.parametrize(
    "options, has_it",
    [({}, True), ({"recipe": "paper"}, False), ({"objective": "mlm"}, False), ({"layers": 1}, False)],
)
def test_the_loss_is_used_only_with_heads_that_compare_pairs(tmp_path, options, has_it):
    bertsmith.pretrain(texts=story(4), output=tmp_path, steps=1, **MATCHING | options)
    assert bool(stored_weight(tmp_path)) == has_it


def test_a_run_that_began_without_the_loss_resumes_without_it(tmp_path):
    with interrupted_after(2):
        bertsmith.pretrain(texts=story(4), output=tmp_path, steps=4, **MATCHING)
    path = tmp_path / "bertsmith.json"
    record = json.loads(path.read_text(encoding="utf-8"))
    del record["settings"]["overlap_weight"]
    path.write_text(json.dumps(record), encoding="utf-8")
    bertsmith.pretrain(texts=story(4), output=tmp_path, steps=4, **MATCHING)
    assert stored_weight(tmp_path) == 0
