import multiprocessing
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

from interrupts import interrupted_epochs
from namedloader import NamedDataLoader, NamedTensor, describe, named, named_collate
from namedloader.device import transfer
from namedloader.tensor import containers
from namedloader.transport import unpacking
from support import CARRIERS, Calls, Pictures, assert_pictures, assert_same, filled, identity


class Foreign(torch.Tensor):
    pass


class Volume(NamedTensor):
    pass


def values(batches):
    return [batch.cpu().unique().item() for batch in batches]


@pytest.mark.parametrize("carrier", CARRIERS)
def test_batches_arrive_with_names_and_attributes(accelerator, carrier, workers):
    loader = NamedDataLoader(Pictures(carrier), 4, num_workers=workers, device=accelerator)
    batches = list(loader)
    assert len(loader) == 2
    assert {field.device for batch in batches for field in batch.values()} == {accelerator}
    assert_pictures(batches, carrier)
    assert torch.accelerator.current_device_index() == 0


def test_subclasses_and_objects_that_move_themselves(accelerator, workers):
    def sample(_):
        ones = torch.ones(2)
        return (
            ones.as_subclass(Foreign),
            ones.as_subclass(Volume).rename("x"),
            pack_sequence([ones]),
        )

    options = {"num_workers": workers, "collate_fn": identity, "device": accelerator}
    ((foreign, volume, packed),) = NamedDataLoader(Calls(sample, 1), None, **options)
    assert (type(foreign), type(volume), volume.names) == (Foreign, Volume, ("x",))
    assert {foreign.device, volume.device, packed.data.device} == {accelerator}
    assert packed.batch_sizes.is_cpu


def test_copies_are_pinned_ahead_and_on_a_side_stream(fake):
    batches = iter(NamedDataLoader(Calls(filled, 6), num_workers=2, device="fake:1"))
    pins = []
    while len(pins) < 4:  # Only a batch that has arrived is copied ahead.
        pins += fake.take_log("pin")
    next(batches)
    copies = [entry for entry in fake.take_log() if entry.what.startswith("h2d")]
    assert [(entry.what, entry.tracked) for entry in copies] == [("h2d_async", True)] * 2
    assert torch.accelerator.current_stream(1).stream_id not in {entry.stream for entry in copies}


def test_nothing_touches_device_0(fake, workers):
    list(NamedDataLoader(Pictures(), 4, num_workers=workers, device="fake:1"))
    assert {entry.device for entry in fake.take_log()} == {1}


def read_at_once(loader):
    return [batch.cpu()[0, 0].item() for batch in loader]


def read_after_dropping(loader):
    clones = [batch.clone() for batch in loader]
    torch.accelerator.synchronize(loader.target_device)
    return [clone.cpu()[0, 0].item() for clone in clones]


@pytest.mark.parametrize("schedule", [read_at_once, read_after_dropping])
def test_no_race(accelerator, schedule, workers):
    loader = NamedDataLoader(Calls(filled, 8), num_workers=workers, device=accelerator)
    assert schedule(loader) == list(range(8))


@pytest.mark.parametrize(
    ("schedule", "guard"), [(read_at_once, "_wait_for"), (read_after_dropping, "_record_stream")]
)
def test_each_schedule_fails_without_its_guard(fake, schedule, guard, workers, monkeypatch):
    transfer._side_stream.cache_clear()  # The old stream's memory still holds the right values.
    monkeypatch.setattr(transfer, guard, lambda *args: None)
    loader = NamedDataLoader(Calls(filled, 8), num_workers=workers, device="fake:1")
    assert schedule(loader) != list(range(8))
    torch.accelerator.synchronize(1)


@pytest.mark.parametrize("persistent", [False, True])
def test_early_exit(accelerator, persistent):
    before = set(multiprocessing.active_children())
    options = {"num_workers": 2, "persistent_workers": persistent, "device": accelerator}
    loader = NamedDataLoader(Calls(filled, 5), **options)
    for stop in (1, 5, 4):
        assert values(batch for _, batch in zip(range(stop), loader, strict=False)) == [
            *range(stop)
        ]
    assert values(loader) == [*range(5)]
    del loader
    assert set(multiprocessing.active_children()) <= before


def test_an_error_comes_in_its_turn(accelerator, workers):
    dataset = Calls(lambda i: filled(6 // (i - 1)), 4)
    batches = iter(NamedDataLoader(dataset, num_workers=workers, device=accelerator))
    assert values([next(batches)]) == [-6]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert values(batches) == [6, 3]


def test_a_dataset_may_wait_for_the_loop(accelerator):
    turns = multiprocessing.Semaphore(1)
    dataset = Calls(lambda i: (turns.acquire(), filled(i))[1], 4)
    seen = []
    for batch in NamedDataLoader(dataset, num_workers=1, timeout=60, device=accelerator):
        seen.append(batch)
        turns.release()
    assert values(seen) == [0, 1, 2, 3]


def test_a_pinned_buffer_may_be_refilled(accelerator):
    buffer = torch.empty(2).pin_memory()
    loader = NamedDataLoader(range(4), collate_fn=lambda s: buffer.fill_(s[0]), device=accelerator)
    assert values(list(loader)) == [0, 1, 2, 3]


def test_objects_that_cannot_be_moved_are_reported():
    holder = types.SimpleNamespace(image=torch.ones(1))
    with pytest.warns(UserWarning, match="SimpleNamespace stay on the CPU"):
        list(NamedDataLoader([holder], None, device="meta"))
    length = types.SimpleNamespace(to={"mm": 1}.__getitem__)
    with pytest.raises(TypeError, match="does not take the device meta"):
        list(NamedDataLoader([length], None, device="meta"))


class LazySampler:
    def __iter__(self):
        return (int(torch.randint(100, ())) for _ in range(9))


def test_random_streams_are_those_of_stock(accelerator, workers, forks):
    def history(cls, **options):
        torch.manual_seed(0)
        dataset = Calls(lambda i: torch.rand(1) + i, 0)
        loader = cls(dataset, sampler=LazySampler(), num_workers=workers, **options)
        return [(batch.cpu(), torch.rand(1)) for batch in loader]

    assert_same(history(NamedDataLoader, device=accelerator), history(DataLoader))


def test_auto(accelerator, monkeypatch):
    loader = NamedDataLoader([1], device="auto")
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    assert loader.target_device == torch.device(accelerator.type, 0)
    with torch.accelerator.device_index(accelerator.index):
        assert loader.target_device == accelerator
    monkeypatch.setenv("LOCAL_RANK", str(accelerator.index))
    assert (loader.device, next(iter(loader)).device) == ("auto", accelerator)


@pytest.mark.parametrize("option", ["device", "pin_memory_device"])
def test_an_index_that_does_not_exist(accelerator, option):
    absent = f"{accelerator.type}:{accelerator.index + 1}"
    loader = NamedDataLoader([1], num_workers=1, pin_memory=True, **{option: absent})
    with pytest.raises(RuntimeError, match=f"{option}='{absent}'.*Choose an index below"):
        iter(loader)


def test_describe_reads_no_device_memory(fake):
    (batch,) = NamedDataLoader(Calls(filled, 1), device="fake:1")
    assert "fake:1" in describe(batch)
    assert fake.take_log("d2h") == []


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_devices_without_streams(device, workers):
    (batch,) = NamedDataLoader([named(torch.ones(2), "x")], num_workers=workers, device=device)
    assert (batch.device.type, batch.names) == (device, ("batch", "x"))


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is an accelerator")
def test_auto_falls_back_to_the_cpu():
    assert NamedDataLoader([1], device="auto").target_device == torch.device("cpu")


@pytest.mark.parametrize("device", ["cuda:99", "gpu", 99])
def test_a_device_that_does_not_exist_starts_no_worker(device, monkeypatch):
    monkeypatch.delattr("multiprocessing.process.BaseProcess.start")
    with pytest.raises(RuntimeError, match=f"device={device!r}"):
        iter(NamedDataLoader([1], num_workers=1, device=device))


def test_a_device_that_a_framework_chose_goes_before_the_rank(accelerator, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    with torch.accelerator.device_index(accelerator.index):
        assert NamedDataLoader([1], device="auto").target_device == accelerator


def test_one_stream_serves_every_epoch_and_loader(fake, workers):
    for _ in range(3):
        list(NamedDataLoader(Calls(filled, 2), num_workers=workers, device="fake:1"))
    assert len({entry.stream for entry in fake.take_log("h2d_async")}) == 1


def test_workers_outlive_the_last_batch(accelerator):
    batches = iter(NamedDataLoader(Calls(filled, 3), num_workers=2, device=accelerator))
    for _ in range(3):
        next(batches)
    assert [worker.is_alive() for worker in batches._workers] == [True, True]


def test_a_batch_does_not_wait_for_the_next(accelerator):
    go = multiprocessing.Event()
    dataset = Calls(lambda i: (i and go.wait(60), filled(i))[1], 2)
    options = {"num_workers": 2, "prefetch_factor": 1, "device": accelerator}
    batches = iter(NamedDataLoader(dataset, **options))
    assert values([next(batches)]) == [0]
    go.set()
    assert values(batches) == [1]


@pytest.mark.parametrize("method", ["process", "thread"])
def test_resuming_after_a_batch_was_copied_ahead(accelerator, method):
    def make():
        options = {"num_workers": 2, "worker_method": method, "device": accelerator}
        return NamedDataLoader(Calls(filled, 6), **options)

    loader, later = make(), make()
    batches = iter(loader)
    first = [next(batches), next(batches)]
    later.load_state_dict(loader.state_dict())
    assert values([*first, *later]) == list(range(6))


def test_no_interrupt_loses_a_batch(accelerator):
    loader = NamedDataLoader(Calls(filled, 4), num_workers=1, device=accelerator)
    for batches in interrupted_epochs(loader, KeyboardInterrupt, step=5):
        assert values(batches) == [0, 1, 2, 3]


def test_a_small_field_is_copied_straight_to_pinned_memory(fake):
    with mock.patch.object(unpacking, "tensor_over", side_effect=AssertionError):
        (batch,) = NamedDataLoader([torch.ones(3)], num_workers=1, pin_memory=True)
    assert (batch.is_pinned(), batch.tolist(), len(fake.take_log("pin"))) == (True, [[1] * 3], 1)


def test_a_list_of_numbers_is_not_walked(accelerator):
    lists = [list(range(512))] * 32
    with mock.patch.object(containers, "kind_of", wraps=containers.kind_of) as walked:
        (batch,) = NamedDataLoader(lists, 32, collate_fn=identity, device=accelerator)
    assert batch == lists
    assert walked.call_count < 200


def test_mps_is_told_which_field_is_float64():
    mover = transfer.Mover(torch.device("mps"))
    batch = named_collate([{"weight": 0.5}])
    with pytest.raises(TypeError, match=r"batch\['weight'\] is torch.float64.*float32"):
        mover.finish(mover.start(batch))


def test_two_threads_each_return_to_their_own_stream(accelerator):
    first_is_in, second_is_in, first_is_out = (threading.Event() for _ in range(3))

    def move(announce, proceed):
        class Pausing(dict):
            def __iter__(self):
                announce.set()
                assert proceed.wait(60)
                return super().__iter__()

        own, mover = torch.Stream(accelerator), transfer.Mover(accelerator)
        torch.accelerator.set_stream(own)
        batch = mover.finish(mover.start(Pausing(x=torch.ones(1))))
        first_is_out.set()
        return torch.accelerator.current_stream(accelerator) == own, batch["x"].cpu().item()

    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(move, first_is_in, second_is_in)
        assert first_is_in.wait(60)
        second = threads.submit(move, second_is_in, first_is_out)
        assert [first.result(), second.result()] == [(True, 1), (True, 1)]
