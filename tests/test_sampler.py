"""BucketSampler alone, and under plain DDP, Accelerate and Lightning."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, save_photo, torchrun
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import vqtok


@pytest.fixture(scope="module")
def bucket_pack(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("buckets")
    for seed in range(23):
        save_photo(folder / f"p/{seed}.png", *[(60, 60), (90, 30), (30, 90)][seed % 3], seed)
    vqtok.encode_files(folder / "p", folder / "k", model=tiny, pack=True, size=64, buckets=True)
    return folder / "k"


@pytest.fixture(scope="module")
def bucketed(bucket_pack):
    return vqtok.TokenDataset(bucket_pack, fields=True)


@given(batch_size=st.integers(1, 9), ranks=st.integers(1, 5), drop_last=st.booleans())
def test_every_rank_gets_as_many_batches_each_of_one_shape(bucketed, batch_size, ranks, drop_last):
    samplers = [
        vqtok.BucketSampler(bucketed, batch_size, drop_last=drop_last, rank=rank, world_size=ranks)
        for rank in range(ranks)
    ]
    assert {len(list(sampler)) for sampler in samplers} == {len(samplers[0])}
    batches = [batch for sampler in samplers for batch in sampler]
    assert all(len(np.unique(bucketed.shapes()[batch], axis=0)) == 1 for batch in batches)
    seen = Counter(index for batch in batches for index in batch)
    if drop_last:
        assert set(seen.values()) <= {1} and {len(batch) for batch in batches} <= {batch_size}
    else:
        assert len(seen) == 23


def test_buckets_stack_in_a_dataloader_in_a_new_order_each_epoch(bucketed):
    sampler, orders = vqtok.BucketSampler(bucketed, 4), []
    for epoch in (0, 1, 0):
        sampler.set_epoch(epoch)
        batches = list(DataLoader(bucketed, batch_sampler=sampler))
        orders.append([batch["name"] for batch in batches])
    assert orders[0] == orders[2] != orders[1]
    assert {batch["tokens"].shape[1:] for batch in batches} == {(16, 16), (8, 32), (32, 8)}
    assert batches[0]["label"].dtype == torch.int64


def test_two_ranks_get_the_same_epochs_in_every_framework(bucket_pack, bucketed):
    """23 samples make 9 batches of up to 3, so some are short and one is repeated."""
    torchrun(ROOT / "tests" / "frameworks.py", bucket_pack)
    names = [sample["name"] for sample in bucketed]

    def epochs(**share):
        sampler = vqtok.BucketSampler(bucketed, 3, seed=7, **share)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            yield [[names[index] for index in batch] for batch in sampler]

    for rank in range(2):
        seen = json.loads(Path(f"rank{rank}.json").read_text())
        expected = list(epochs(rank=rank, world_size=2))
        assert expected[0] != expected[1] and len(expected[0]) == 5
        assert seen.pop("accelerate's length") == 5
        assert seen.pop("lightning alone") == list(epochs())
        assert len(seen) == 7 and seen == dict.fromkeys(seen, expected)
