"""A map-style dataset on four real ranks. This file is also the script that they run."""

import importlib
import itertools
import os
import random
import time
from unittest import mock

import pytest
import torch
from launching import gathered, launch, run_scenarios
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.utils import data

from namedloader import Budget, NamedDataLoader, Shards
from support import Calls, ids, warned

LENGTH = 21
NOISY = Calls(lambda index: index + torch.rand(()), LENGTH)


class Shuffler(data.Sampler):
    def __init__(self, seed):
        self.seed, self.epoch = seed, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return LENGTH

    def __iter__(self):
        return iter(random.Random(f"{self.seed} {self.epoch}").sample(range(LENGTH), LENGTH))


def real(loader):
    return [values.tolist() for values, index in loader if index[0] >= 0]


def in_steps(shares):
    return [batch for step in itertools.zip_longest(*shares) for batch in step if batch]


def shuffled(ranks, **options):
    return NamedDataLoader(NOISY, 2, shuffle=True, ranks=ranks, index="id", uneven="pad", **options)


def any_order_is_divided():
    orders = [
        lambda: {"batch_size": 2, "sampler": data.WeightedRandomSampler(range(LENGTH), LENGTH)},
        lambda: {"batch_size": 2, "sampler": Shuffler(0), "num_workers": 1},
        lambda: {"batch_sampler": data.BatchSampler(Shuffler(0), 8, drop_last=False)},
        lambda: {"shuffle": True, "budget": Budget("t", 40, sizes=range(LENGTH))},
    ]
    torch.manual_seed(distributed.get_rank())
    for order, uneven in itertools.product(orders, ["pad", "keep"]):
        alone = NamedDataLoader(NOISY, ranks=(0, 1), index="id", **order())
        loader = NamedDataLoader(NOISY, ranks="auto", index="id", uneven=uneven, **order())
        for epoch in range(2):
            alone.set_epoch(epoch), loader.set_epoch(epoch)
            with warned() as texts:
                assert in_steps(gathered(real(loader))) == real(alone)
            assert texts == []


def error_of(loader):
    """Take steps as DDP does. A rank that has raised goes on with the collectives alone."""
    batches, text = iter(loader), None
    for _ in range(3):
        try:
            next(batches, None)
        except RuntimeError as error:
            text = text or str(error)
        distributed.barrier()
    return text


def ranks_that_differ_raise():
    rank = distributed.get_rank()
    late = shuffled("auto")
    late.set_epoch(int(rank == 3))
    loaders = {
        "seed: 4": shuffled("auto", seed=42 + rank),
        "length: 2": NamedDataLoader(range(20 + (rank == 1)), ranks="auto"),
        "epoch: ": late,
        "batch size: ": NamedDataLoader(NOISY, 1 + rank % 2, ranks="auto"),
        "order, so": NamedDataLoader(NOISY, 2, sampler=Shuffler(rank == 2), ranks="auto"),
    }
    for words, loader in loaders.items():
        assert f"differ in their {words}" in error_of(loader)


def a_rank_may_iterate_alone():
    loader = shuffled("auto")
    if distributed.get_rank() == 0:
        assert len(list(loader)) == 3
    distributed.barrier()
    assert "differ in their epoch" in error_of(loader)
    loader.set_epoch(1)
    assert error_of(loader) is None


def ranks_that_drift_apart_without_collectives_do_not_raise():
    loaders = [shuffled("auto"), NamedDataLoader(range(9), ranks="auto")]
    time.sleep(0.05 * distributed.get_rank())
    assert [len(list(loader)) for loader in loaders * 3] == [3] * 6


def one_rank_peeks():
    for loader in [
        shuffled("auto"),
        NamedDataLoader(NOISY, 2, sampler=Shuffler(0), ranks="auto", index="id"),
        NamedDataLoader(
            NOISY, ranks="auto", index="id", budget=Budget("t", 40, sizes=range(LENGTH))
        ),
        NamedDataLoader(
            Shards(["a"], lambda _: range(LENGTH)), ranks="auto", index="id", shuffle=True
        ),
    ]:
        if distributed.get_rank() == 0:
            next(iter(loader))
        distributed.barrier()
        found = [int(value) for batch in in_steps(gathered(real(loader))) for value in batch]
        assert sorted(found) == list(range(LENGTH))


def a_data_pipe_is_divided_among_the_ranks_that_are_named():
    pairs = [distributed.new_group(pair) for pair in ([0, 2], [1, 3])]
    pipe = data.datapipes.iter.IterableWrapper(range(8)).sharding_filter()
    for workers in (0, 1):
        loader = NamedDataLoader(
            pipe, 4, ranks=pairs[distributed.get_rank() % 2], num_workers=workers
        )
        assert gathered(ids(loader)) == [[[0, 2, 4, 6]]] * 2 + [[[1, 3, 5, 7]]] * 2


def sibling_groups_with_one_store_prefix_are_not_crossed():
    rank, c10d = distributed.get_rank(), distributed.distributed_c10d
    group = [distributed.new_group(pair) for pair in ([0, 1], [2, 3])][rank // 2]
    # This is how split_group leaves sibling groups on torch 2.8 and 2.9.
    c10d._world.pg_map[group] = "gloo", distributed.PrefixStore("9/", c10d._get_default_store())
    time.sleep(0 if rank in (0, 3) else 0.3)
    steps = len(list(NamedDataLoader(Noise(rank), 2, ranks=group, uneven="drop")))
    assert steps == (3, 7)[rank // 2]  # The ranks of a group share its 6 or 14 batches.


def a_group_with_the_fake_backend():
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    group = distributed.new_group(backend="fake")
    assert len(list(NamedDataLoader(Noise(distributed.get_rank()), 2, ranks=group))) == 5


def a_wrong_network_interface_is_named():
    with (
        mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="absent0"),
        pytest.raises(RuntimeError, match="Set GLOO_SOCKET_IFNAME"),
    ):
        list(NamedDataLoader(Noise(distributed.get_rank()), 2, ranks="auto"))


def rank_0s_state_resumes_a_smaller_group():
    pair, loader = distributed.new_group([1, 3]), shuffled("auto")
    first = in_steps(gathered(real(itertools.islice(loader, 1))))
    state = gathered(loader.state_dict())[0]
    if distributed.get_rank() in (1, 3):
        resumed = shuffled(pair, num_workers=1)
        resumed.load_state_dict(state)
        assert first + in_steps(gathered(real(resumed), pair)) == real(shuffled((0, 1)))
    else:
        with pytest.raises(TypeError, match="a process group that this process is in"):
            shuffled(pair)


class Noise(data.IterableDataset):
    def __init__(self, share):
        self.share = share

    def __iter__(self):
        return (self.share + torch.rand(()) for _ in range(4 + 4 * self.share))


def tensor_parallel_peers_get_equal_batches():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    share = mesh["dp"].get_local_rank()
    torch.manual_seed(distributed.get_rank())
    for ranks in (mesh["dp"], mesh["dp"].get_group()):
        weighted = data.WeightedRandomSampler(range(LENGTH), LENGTH)
        loaders = [
            shuffled(ranks),
            NamedDataLoader(NOISY, 2, sampler=weighted, ranks=ranks, index="id"),
            NamedDataLoader(Noise(share), 2, ranks=ranks, index="id", seed=0, num_workers=1),
        ]
        for loader, steps in zip(loaders, (6, 6, 3), strict=True):
            with warned() as texts:
                first, peer, second, its_peer = gathered(list(map(ids, loader)))
            assert (first, second, len(first), texts) == (peer, its_peer, steps, [])
            assert first != second
        shares = gathered(real(shuffled(ranks)), mesh["dp"].get_group())
        assert in_steps(shares) == real(shuffled((0, 1)))
    with pytest.raises(ValueError, match=r"mesh\['dp'\]"):
        shuffled(mesh)


def a_bad_batch_does_not_stall_the_job():
    dataset = Calls(lambda index: None if index in (2, 3) else index, LENGTH)
    seen = torch.zeros(LENGTH)
    with warned():
        for _, index in NamedDataLoader(dataset, 2, ranks="auto", index="id", max_skipped=2):
            counts = index[index >= 0].bincount(minlength=LENGTH)
            distributed.all_reduce(counts)
            seen += counts
    assert seen.tolist() == [index not in (2, 3) for index in range(LENGTH)]


def the_two_traps():
    def texts_of(sets_epoch=False, **options):
        loader = NamedDataLoader(NOISY, 2, **options)
        with warned() as texts:
            for epoch in range(3):
                if sets_epoch:
                    loader.sampler.set_epoch(epoch)
                list(loader)
        return texts

    (text,) = texts_of(sampler=data.DistributedSampler(NOISY))
    assert "same order as in the epoch before" in text
    with pytest.raises(ValueError, match="each of the 4 ranks would get the same indices"):
        texts_of(shuffle=True, seed=0)
    assert texts_of(True, sampler=data.DistributedSampler(NOISY), seed=0) == []
    assert texts_of(shuffle=True) == texts_of(shuffle=True, seed=0, ranks="auto") == []


SCENARIOS = [
    any_order_is_divided,
    ranks_that_differ_raise,
    a_rank_may_iterate_alone,
    ranks_that_drift_apart_without_collectives_do_not_raise,
    one_rank_peeks,
    a_data_pipe_is_divided_among_the_ranks_that_are_named,
    sibling_groups_with_one_store_prefix_are_not_crossed,
    a_group_with_the_fake_backend,
    a_wrong_network_interface_is_named,
    rank_0s_state_resumes_a_smaller_group,
    tensor_parallel_peers_get_equal_batches,
    a_bad_batch_does_not_stall_the_job,
    the_two_traps,
]


@pytest.mark.slow
def test_on_four_ranks():
    launch(__file__, 4)


if __name__ == "__main__":
    early = shuffled("auto")
    before = real(early)

    def a_loader_made_before_the_group():
        assert in_steps(gathered(before)) == real(shuffled((0, 1)))
        early.set_epoch(0)
        assert (len(early), real(early)) == (3, before)

    run_scenarios([a_loader_made_before_the_group, *SCENARIOS])
