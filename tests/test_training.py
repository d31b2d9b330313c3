"""Crops, labels and wrappers; and the loader under real trainers."""

import importlib.util
import itertools
import json
import os
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import servers
from builders import write_ark

import mmfeat
from mmfeat.transforms import Ids, Select

torch = pytest.importorskip("torch")
from torch.utils.data import ConcatDataset, DataLoader, Subset, WeightedRandomSampler  # noqa: E402

from mmfeat.torch import BucketSampler, Dataset, ahead, collate  # noqa: E402

LENGTHS = {f"u{i}": 100 + 17 * i for i in range(12)}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def store():
    """Each value is the number of the frame where its row starts."""
    write_ark("feats.ark", {key: np.arange(rows, dtype="f4")[:, None] for key, rows in LENGTHS.items()})
    write_ark("ali.ark", {key: np.arange(0, rows - 4, 3, dtype="i4") for key, rows in LENGTHS.items()})
    write_ark("ivectors.ark", {key: np.arange(0, rows, 10, "f4")[:, None] for key, rows in LENGTHS.items()})
    return mmfeat.open("feats.ark")


def crops(batches):
    return [list(zip(batch["keys"], batch["starts"].tolist(), strict=True)) for batch in batches]


def bucketed(store, dataset=None, **options):
    sampler = BucketSampler(store.lengths, 100, frames=50)
    return DataLoader(
        dataset or Dataset(store, frames=50), batch_sampler=sampler, collate_fn=collate, **options
    )


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}])
def test_passes_differ_and_a_seed_repeats_them(store, workers):
    def run():
        torch.manual_seed(1)
        loader = DataLoader(Dataset(store, frames=50), 4, collate_fn=collate, **workers)
        return crops(loader), crops(loader)

    first, second = run()
    assert first != second
    assert run() == (first, second)


@pytest.mark.parametrize("size", [1, 8])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_each_draw_has_its_own_crop(store, sets_epoch, size):
    dataset = Dataset(store, frames=50)
    if sets_epoch:
        dataset.set_epoch(0)
    loader = DataLoader(dataset, size, sampler=WeightedRandomSampler(torch.ones(12), 400), collate_fn=collate)
    assert len({crop for batch in crops(loader) for crop in batch}) > 250


def test_a_resumed_run_goes_on_as_the_whole_one(store):
    whole, resumed = bucketed(store), bucketed(store, num_workers=1)
    epochs = [crops(whole) for _ in range(3)]
    resumed.batch_sampler.set_epoch(1, start=4)
    list(resumed.batch_sampler)
    assert [crops(resumed), crops(resumed)] == [epochs[1][4:], epochs[2]]


def test_set_epoch_resumes_any_sampler(store):
    def run(batches):
        dataset = Dataset(store, frames=50)
        dataset.set_epoch(3)
        return crops(DataLoader(dataset, batch_sampler=batches, collate_fn=collate))

    assert run([[0, 1], [2, 3]])[1:] == run([[2, 3]])


@pytest.mark.parametrize("frames", [60, 92])
def test_stores_at_other_rates_stay_in_step(store, frames):
    joined = mmfeat.join(feats=store, ali="ali.ark", ivectors="ivectors.ark")
    dataset = Dataset(joined, frames=frames, periods={"ali": 3, "ivectors": 10})
    batch = collate(dataset.__getitems__(list(range(12)) * 20))
    assert batch["ali"].tolist() == batch["feats"][:, ::3, 0].tolist()
    assert torch.equal(batch["ivectors"], batch["feats"][:, ::10])


@pytest.mark.parametrize(
    "options", [{"frames": 9}, {"frames": 9, "crop": ["feats", "ali"]}, {"periods": {"ali": 2}}]
)
def test_lengths_that_fit_no_period_are_refused(store, options):
    with pytest.raises(mmfeat.UsageError, match="'u0' has 100 rows in feats but 32 in ali"):
        Dataset(mmfeat.join(feats=store, ali="ali.ark"), **options)


def test_a_short_crop_is_repeated_in_step(store):
    item = Dataset(mmfeat.join(feats=store, ali="ali.ark"), frames=250, periods={"ali": 3}, pad="repeat")[0]
    assert item["feats"][:, 0].tolist() == [frame % 96 for frame in range(250)]
    assert item["ali"].tolist() == item["feats"][::3, 0].tolist()
    assert item["feats_lengths"] == 250


def test_cross_entropy_takes_labels_and_skips_their_padding(store):
    batch = collate(Dataset(mmfeat.join(feats=store, ali="ali.ark")).__getitems__([0, 11]))
    losses = torch.nn.functional.cross_entropy(torch.zeros(2, 300, 95), batch["ali"], reduction="none")
    assert (losses > 0).sum(1).tolist() == batch["ali_lengths"].tolist()


def test_mappings_become_tensors_and_lists(store):
    joined = mmfeat.join(
        feats=store,
        speaker={key: rows % 5 for key, rows in LENGTHS.items()},
        name={key: f"é{key}" for key in LENGTHS},
        tokens={key: [7] * i for i, key in enumerate(LENGTHS)},
        ali={key: np.arange(rows) for key, rows in LENGTHS.items()},
    )
    batch = collate(Dataset(joined, frames=20, crop=["feats", "ali"]).__getitems__([2, 0]))
    assert batch["speaker"].tolist() == [4, 0]
    assert batch["name"] == ["éu2", "éu0"]
    assert batch["tokens"].tolist() == [[7, 7], [-100, -100]]
    assert batch["ali"].tolist() == batch["feats"][..., 0].tolist()


def test_an_augmentation_sees_no_padding_and_may_change_the_rows(store):
    def halved(item):
        return item | {"data": item["data"][::2], "last": item["data"][-1, 0]}

    batch = collate(Dataset(store, pad=-1, transform=halved).__getitems__([0, 1]))
    assert batch["last"].tolist() == [99, 116]
    assert batch["lengths"].tolist() == [50, 59]
    assert batch["data"][0, 49:51, 0].tolist() == [98, -1]


class Copying(torch.utils.data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return {**self.inner[index]}


@pytest.mark.parametrize("wrap", [Copying, lambda d: ConcatDataset([d]), lambda d: Subset(d, range(12))])
def test_a_wrapper_gives_the_same_batch(store, wrap):
    dataset = Dataset(mmfeat.join(feats=store, ali="ali.ark"), pad={"feats": 0.5})
    wrapped, plain = (
        next(iter(DataLoader(each, 12, collate_fn=collate))) for each in (wrap(dataset), dataset)
    )
    assert wrapped.pop("keys") == plain.pop("keys")
    torch.testing.assert_close(wrapped, plain)


def test_a_subclass_sees_each_record_and_keeps_the_crops(store):
    class Marked(Dataset):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"index": int(index)}

    batches = list(bucketed(store, Marked(store, frames=50)))
    assert crops(batches) == crops(bucketed(store))
    assert batches[0]["keys"] == [f"u{index}" for index in batches[0]["index"]]


def test_faults_in_side_tables_show_before_training(store):
    speakers = dict.fromkeys(LENGTHS, "a") | {"u7": "b"}
    Path("utt2spk").write_text("".join(f"{key} {speaker}\n" for key, speaker in speakers.items()))
    for mapped in (
        store.normalized({"a": mmfeat.stats(store)}, by="utt2spk", variance=False),
        store.map(Select({key: np.ones(rows + (key == "u7")) for key, rows in LENGTHS.items()})),
        mmfeat.open("utt2spk").map(Ids(["a"])),
    ):
        with pytest.raises(mmfeat.Error, match="'u7'"):
            Dataset(mapped)


def test_slow_storage_has_the_next_batch_read_ahead(store, monkeypatch):
    expected, readers = crops(bucketed(store)), {}
    has_begun = {key: threading.Event() for key in store}

    def noted(key, array):
        readers.setdefault(key, []).append(threading.current_thread())
        has_begun[key].set()
        return array

    loader = bucketed(store, Dataset(store.map(noted), frames=50))
    readers.clear()
    for event in has_begun.values():
        event.clear()
    monkeypatch.setattr(ahead, "is_slow", lambda waiting, working: True)
    found = []
    for number, batch in enumerate(loader, 1):
        found += crops([batch])
        # From the second batch on, the next is read while the caller does nothing.
        if 1 < number < len(expected):
            assert has_begun[expected[number][0][0]].wait(60)
    assert found == expected
    assert [len(threads) for threads in readers.values()] == [1] * 12
    assert threading.main_thread() not in readers[expected[-1][0][0]]


def test_a_long_batch_of_cached_records_is_not_taken_for_slow_storage():
    assert ahead.is_slow(waiting=0.005, working=0.001)
    assert not ahead.is_slow(waiting=0.003, working=0.010)
    assert not ahead.is_slow(waiting=0.001, working=0.0001)


PRELUDE = """
import json, os, torch, mmfeat
from mmfeat.torch import BucketSampler, Dataset, collate
store, rank, epochs = mmfeat.open("feats.ark"), os.environ["RANK"], [[], []]
def loader(**options):
    sampler = BucketSampler(store.lengths, 150, frames=50)
    return torch.utils.data.DataLoader(Dataset(store, frames=50), batch_sampler=sampler, collate_fn=collate, **options)
def note(epoch, batch):
    epochs[epoch] += zip(batch["keys"], batch["starts"].tolist())
"""
LIGHTNING = """
import lightning
from lightning.pytorch.strategies import DDPStrategy
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        note(self.current_epoch, batch)
        return self.layer(batch["data"]).mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
def trainer(epochs):
    return lightning.Trainer(
        max_epochs=epochs, accelerator="cpu", devices=2, strategy=DDPStrategy(), use_distributed_sampler=False,
        logger=False, enable_checkpointing=False, enable_progress_bar=False,
    )
first = trainer(1)
first.fit(Model(), loader(num_workers=1))
first.save_checkpoint("last.ckpt")
trainer(2).fit(Model(), loader(num_workers=1), ckpt_path="last.ckpt")
"""
ACCELERATE = """
import accelerate
prepared = accelerate.Accelerator(cpu=True).prepare(loader(num_workers=1))
for epoch in range(2):
    for batch in prepared:
        note(epoch, batch)
assert len(prepared) == 2
"""


@pytest.fixture
def port():
    with servers.reserved_port() as reserved:
        yield reserved


@pytest.mark.parametrize(
    ("package", "code"),
    [("lightning", LIGHTNING), ("accelerate", ACCELERATE)],
    ids=["lightning", "accelerate"],
)
def test_two_ranks_of_a_trainer_share_each_epoch(store, port, package, code):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    settings = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    Path("run.py").write_text(PRELUDE + code + "with open(rank, 'w') as out: json.dump(epochs, out)")
    ranks = [
        subprocess.Popen([sys.executable, "run.py"], env=os.environ | settings | {"RANK": n, "LOCAL_RANK": n})
        for n in "01"
    ]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (json.loads(Path(rank).read_text()) for rank in "01")
    alone = bucketed(store)
    for one, other in zip(first, second, strict=True):
        assert len(one) == len(other)
        assert sorted(map(tuple, one + other)) == sorted(crop for batch in crops(alone) for crop in batch)


class Wrapper(torch.utils.data.Dataset):
    def __init__(self, dataset, change):
        self.dataset, self.change = dataset, change

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.change(self.dataset[index])


def first_batch(dataset):
    return next(iter(DataLoader(dataset, 2, collate_fn=collate)))


def test_a_wrapped_batch_holds_every_records_values():
    waves = {"a": np.full((9, 1), 100, "i2"), "b": np.array([[0.25], [40000]], "f4")}
    assert first_batch(Wrapper(Dataset(waves), dict))["data"][:, :2, 0].tolist() == [
        [100, 100],
        [0.25, 40000],
    ]


@pytest.mark.parametrize("name", ["ali", "labels"])
def test_labels_keep_their_pad_without_their_lengths(name):
    feats = {"a": np.ones((2, 3), "f4"), "b": np.ones((4, 3), "f4")}
    corpus = mmfeat.join(feats=feats, ali={key: [1] * len(value) for key, value in feats.items()})

    def change(item):
        return {name: item["ali"]}

    for dataset in Dataset(corpus, transform=change), Wrapper(Dataset(corpus), change):
        assert first_batch(dataset)[name][0].tolist() == [1, 1, -100, -100]
    with pytest.raises(mmfeat.UsageError, match=r"pad=0\.5"):
        first_batch(Dataset(corpus, pad=0.5))


@pytest.mark.parametrize("name", ["key", "keys", "starts", "feats_lengths"])
def test_a_store_may_not_have_the_name_of_a_batchs_own_field(store, name):
    with pytest.raises(mmfeat.UsageError, match=f"field '{name}'"):
        Dataset(mmfeat.join(feats=store, **{name: dict.fromkeys(store, 1)}), frames=5)


def test_labels_of_equally_long_records_need_their_period():
    feats = dict.fromkeys("ab", np.ones((300, 2), "f4"))
    corpus = mmfeat.join(feats=feats, ali=dict.fromkeys("ab", np.arange(100)))
    with pytest.raises(mmfeat.UsageError, match="periods="):
        Dataset(corpus, frames=90)
    assert first_batch(Dataset(corpus, frames=90, periods={"ali": 3}))["ali"].shape == (2, 30)
    assert first_batch(Dataset(corpus, frames=90, crop=["feats"]))["ali"].shape == (2, 100)
    tags = mmfeat.join(feats=feats, tags=dict.fromkeys("ab", np.arange(527)))
    assert first_batch(Dataset(tags, frames=90))["tags"].shape == (2, 527)


@pytest.mark.parametrize("steps", [2, 6])
@pytest.mark.parametrize("is_bucketed", [False, True])
def test_passes_that_stop_early_differ_under_accelerate(store, is_bucketed, steps):
    accelerate = pytest.importorskip("accelerate")
    loader = bucketed(store) if is_bucketed else DataLoader(Dataset(store, frames=50), 2, collate_fn=collate)
    prepared = accelerate.Accelerator(cpu=True).prepare(loader)
    first, second, third = (crops(itertools.islice(prepared, steps)) for _ in range(3))
    assert first != second != third != first
    prepared.set_epoch(0)
    assert crops(itertools.islice(prepared, steps)) == first


def test_a_chosen_epoch_ends_with_its_last_batch(store):
    loader = bucketed(store)
    loader.batch_sampler.set_epoch(3)
    assert crops(itertools.islice(loader, len(loader))) != crops(itertools.islice(loader, len(loader)))


def test_a_loader_that_lightning_cycles_never_repeats_a_pass(store):
    lightning, seen = pytest.importorskip("lightning"), []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            seen.append(tuple(crops([batch["short"]])[0]))
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    with warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", **quiet)
        trainer.fit(Model(), {"short": bucketed(store), "long": DataLoader(range(12))})
    assert len(set(seen)) == len(seen) == 36


def test_a_subclass_gets_two_views_of_a_record(store):
    class TwoViews(Dataset):
        def __getitem__(self, index):
            return super().__getitem__(index)["starts"], super().__getitem__(index)["starts"]

    first, second = map(torch.cat, zip(*bucketed(store, TwoViews(store, frames=50)), strict=True))
    assert (first != second).sum() > 8


def test_a_sampler_of_batches_must_be_given_as_one(store):
    loader = DataLoader(Dataset(store), sampler=BucketSampler(store.lengths, 999), batch_size=None)
    with pytest.raises(mmfeat.UsageError, match="batch_sampler="):
        next(iter(loader))


@pytest.mark.parametrize("empty", ["a", "b"])
def test_an_empty_list_does_not_make_labels_real(empty):
    labels = {"a": [4], "b": [5], "c": [3, 2]} | {empty: []}
    dataset = Dataset(mmfeat.join(y=labels, x=dict.fromkeys(labels, 1.0)))
    for positions in [0, 1, 2], ["ab".index(empty)]:
        assert collate(dataset.__getitems__(positions))["y"].dtype == torch.int64


def test_the_loader_changes_no_value_in_silence(store):
    with pytest.raises(mmfeat.UsageError, match="without loss"):
        Dataset(mmfeat.join(n=dict.fromkeys(store, 1), weight=dict.fromkeys(store, 1.7)), dtype="i4")[0]
    narrowed = Dataset(
        mmfeat.join(feats=store, ali="ali.ark"), transform=lambda item: item | {"ali": item["ali"].byte()}
    )
    with pytest.raises(mmfeat.UsageError, match="cannot hold its pad of -100"):
        narrowed.__getitems__([0, 1])


def test_each_part_of_a_concatenation_keeps_its_pad(store):
    both = ConcatDataset([Dataset(store, pad=-1), Dataset(store, pad=-7)])
    assert collate([both[0], both[len(store)], both[1]])["data"][:2, -1, 0].tolist() == [-1, -7]


@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_accelerates_epoch_holds_only_for_its_own_passes(store, start):
    accelerate = pytest.importorskip("accelerate")
    dataset = Dataset(store, frames=50)
    workers = {"num_workers": 1, "multiprocessing_context": start} if start else {}
    prepared = accelerate.Accelerator(cpu=True).prepare(DataLoader(dataset, 4, collate_fn=collate, **workers))
    first = crops(prepared)
    plain = DataLoader(dataset, 4, collate_fn=collate, num_workers=1)
    assert first != crops(plain) != crops(plain)
    dataset.set_epoch(0)
    assert crops(plain) == first
