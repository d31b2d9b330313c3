"""The dataset and the sampler, through real DataLoaders and DDP."""

import json
import subprocess
import sys
from pathlib import Path

import builders as b
import numpy as np
import pytest
from builders import same, write_ark
from hypothesis import given
from hypothesis import strategies as st

import mmfeat

torch = pytest.importorskip("torch")
from mmfeat.torch import BucketSampler, Dataset, collate  # noqa: E402

MADE = {f"u{i}": b.compressed_record(1, 5 + 3 * i, 6) for i in range(30)}


@pytest.fixture
def joined():
    write_ark("a.ark", {key: pair[0] for key, pair in MADE.items()}, "a.scp")
    write_ark("ali.ark", {key: np.arange(len(pair[1]), dtype="i4") for key, pair in reversed(MADE.items())})
    Path("utt2spk").write_text("".join(f"{key} s{key}\n" for key in MADE))
    return mmfeat.join(feats="a.scp", ali="ali.ark", speaker="utt2spk")


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_crops_through_a_loader(joined, context):
    dataset = Dataset(joined, frames=20, seed=1, pad={"ali": -100})
    sampler = BucketSampler(joined.lengths, 100, frames=20)
    workers = (
        {"num_workers": 2, "multiprocessing_context": context, "persistent_workers": True} if context else {}
    )
    loader = torch.utils.data.DataLoader(dataset, batch_sampler=sampler, collate_fn=collate, **workers)
    epochs = []
    for epoch in 0, 1, 0:
        sampler.set_epoch(epoch)
        epochs.append({})
        for batch in loader:
            for i, key in enumerate(batch["keys"]):
                start, count = int(batch["starts"][i]), int(batch["feats_lengths"][i])
                assert count == min(20, len(MADE[key][1])) and batch["speaker"][i] == f"s{key}"
                assert same(batch["feats"][i, :count].numpy(), MADE[key][1][start : start + count])
                assert batch["ali"][i].tolist() == [*range(start, start + count)] + [-100] * (20 - count)
                epochs[-1][key] = start
            batch["feats"].zero_()
    assert epochs[0] == epochs[2] != epochs[1] and epochs[0].keys() == MADE.keys()


def test_other_samplers_and_single_items(joined):
    dataset = Dataset(joined.stores["feats"], frames=4)
    loader = torch.utils.data.DataLoader(
        dataset, batch_size=30, collate_fn=collate, num_workers=1, persistent_workers=True
    )
    dataset.set_epoch(0)
    first = next(iter(loader))
    dataset.set_epoch(1)
    assert not torch.equal(next(iter(loader))["starts"], first["starts"])
    item = Dataset(joined.stores["feats"])[-1]
    assert item["key"] == "u29" and same(item["data"].numpy(), MADE["u29"][1])
    dataset.set_epoch(0)
    plain = next(iter(torch.utils.data.DataLoader(dataset, batch_size=30)))
    assert torch.equal(plain["data"], first["data"])


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_large_batches_stay_whole_while_workers_reuse_their_memory(context):
    made = {f"u{i}": b.compressed_record(1, 250 + 7 * (i * 5 % 24), 80, i) for i in range(24)}
    write_ark("a.ark", {key: pair[0] for key, pair in made.items()})
    dataset = Dataset(mmfeat.join(one="a.ark", two=mmfeat.open("a.ark")))
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": context}
    loader = torch.utils.data.DataLoader(dataset, collate_fn=collate, **options)
    next(iter(loader))  # An abandoned epoch leaves batches on their way.
    for batch, (key, (_, values)) in zip([*loader, *loader], [*made.items()] * 2, strict=True):
        assert type(batch) is dict and batch["keys"] == [key]
        assert same(batch["one"][0].numpy(), values) and same(batch["two"][0].numpy(), values)


def test_tensors_that_a_collate_function_adds_arrive(joined):
    extras = {
        "turned": torch.arange(40_000).reshape(200, 200).T,
        "brain": torch.full((40_000,), 1.5, dtype=torch.bfloat16),
        "number": torch.tensor(3.0),
    }

    def extended(batch):
        fields = collate(batch)
        fields.update(extras)
        return fields

    options = {"num_workers": 1, "collate_fn": extended, "multiprocessing_context": "fork"}
    batch = next(iter(torch.utils.data.DataLoader(Dataset(joined), **options)))
    assert all(torch.equal(batch[name], tensor) for name, tensor in extras.items())


def test_targets_that_nearly_match_are_refused(joined):
    write_ark("short.ark", {key: np.arange(len(pair[1]) - 1, dtype="i4") for key, pair in MADE.items()})
    with pytest.raises(mmfeat.UsageError, match="crop="):
        Dataset(mmfeat.join(feats="a.scp", ali="short.ark"), frames=3)


def test_features_are_cropped_wherever_they_stand_in_a_join(joined):
    write_ark("x.ark", {key: b.reals(9) for key in MADE})
    item = Dataset(mmfeat.join(speaker="utt2spk", xvector="x.ark", feats="a.scp"), frames=3)[20]
    assert item["feats"].shape == (3, 6) and item["xvector"].shape == (9,)


def test_workers_use_one_thread(joined):
    loader = torch.utils.data.DataLoader(range(1), num_workers=1, collate_fn=lambda _: mmfeat.get_threads())
    mmfeat.set_threads(4)
    try:
        assert list(loader) == [1]
    finally:
        mmfeat.set_threads(None)


@given(st.lists(st.integers(0, 100), min_size=8, max_size=80), st.integers(1, 4), st.integers(0, 3))
def test_sampler(lengths, ranks, epoch):
    def batches(rank, start=0):
        sampler = BucketSampler(lengths, 250, max_size=9, seed=5, rank=rank, world_size=ranks)
        sampler.set_epoch(epoch, start)
        assert len(sampler) == len(list(sampler))
        return list(sampler)

    shares = [batches(rank) for rank in range(ranks)]
    assert len(set(map(len, shares))) == 1 and batches(0, 2) == shares[0][2:]
    assert sorted(i for share in shares for batch in share for i in batch) == list(range(len(lengths)))
    assert all(
        0 < len(batch) <= 9 and len(batch) * max(lengths[i] for i in batch) <= 250
        for share in shares
        for batch in share
    )


RANK = """
import json, sys, torch, mmfeat, mmfeat.torch
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", init_method="file://" + sys.argv[2], rank=rank, world_size=2)
store = mmfeat.open("a.scp")
sampler = mmfeat.torch.BucketSampler(store.lengths, 200)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 1))
keys = []
dataset = mmfeat.torch.Dataset(store)
for batch in torch.utils.data.DataLoader(dataset, batch_sampler=sampler, collate_fn=mmfeat.torch.collate):
    model(batch["data"]).sum().backward()
    keys.append(batch["keys"])
print(json.dumps([keys, model.module.weight.grad.tolist()]))
torch.distributed.destroy_process_group()
"""


def test_two_ddp_ranks(joined, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    commands = ([sys.executable, "-c", RANK, str(rank), str(tmp_path / "meeting")] for rank in range(2))
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    (first, gradient), (second, other) = (
        json.loads(rank.communicate(timeout=120)[0].splitlines()[-1]) for rank in ranks
    )
    assert len(first) == len(second) and gradient == other
    assert sorted(key for batch in first + second for key in batch) == sorted(MADE)
