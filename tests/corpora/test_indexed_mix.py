"""A Mix of map-style datasets is indexed."""

import itertools
import json
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from namedloader import Mix, NamedDataLoader, Pack, Shards
from support import Calls

pytestmark = pytest.mark.filterwarnings("ignore:sample .* is skipped")
LENGTHS = {"a": 50, "b": 170, "c": 31}


def mix_of(weights, until="first", lengths=LENGTHS):
    """A sample is a number whose thousands say which source it is from."""
    starts = {name: 1000 * at for at, name in enumerate(lengths)}
    sources = {n: (range(starts[n], starts[n] + lengths[n]), w) for n, w in weights.items()}
    return Mix(sources, until=until)


def flat(batches):
    return [number for batch in batches for number in batch.tolist()]


@settings(max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 9)), min_size=1, max_size=4),
    st.sampled_from(["first", "all"]),
    st.integers(2, 5),
    st.integers(1, 3),
)
def test_the_epoch_ends_when_a_source_really_does(sources, until, size, count):
    lengths, weights = (
        dict(zip("abcd", each, strict=False)) for each in zip(*sources, strict=True)
    )
    mix = mix_of(weights, until, lengths)
    order = flat(NamedDataLoader(mix, size, shuffle=True, seed=1))
    assert len(order) == len(mix)

    def is_over(numbers):
        counts = Counter(number // 1000 for number in set(numbers))
        is_through = (counts[at] == length for at, length in enumerate(lengths.values()))
        return any(is_through) if until == "first" else all(is_through)

    assert is_over(order)
    assert not is_over(order[:-1])
    assert until == "all" or len(set(order)) == len(order)
    options = {"shuffle": True, "seed": 1, "index": "id"}
    loaders = [NamedDataLoader(mix, size, ranks=(rank, count), **options) for rank in range(count)]
    steps = list(zip(*loaders, strict=True))
    assert len(steps) == len(loaders[0])
    assert flat(batch[index >= 0] for step in steps for batch, index in step) == order
    assert loaders[-1].batch_at(len(steps) - 1)[0].tolist() == steps[-1][-1][0].tolist()


def test_every_batch_keeps_the_proportions():
    loader = NamedDataLoader(mix_of({"a": 7, "b": 2, "c": 1}, "never"), 100, shuffle=True)
    for batch in itertools.islice(loader, 50):
        counts = torch.bincount(batch // 1000)
        assert (counts - torch.tensor([70, 20, 10])).abs().max() <= 2
    with pytest.raises(TypeError, match="never ends"):
        len(loader)


def test_each_pass_has_a_new_order():
    loader = NamedDataLoader(mix_of({"a": 1}, "never"), 50, shuffle=True, seed=0)
    passes = [tuple(batch.tolist()) for batch in itertools.islice(loader, 300)]
    assert len(set(passes)) == 300
    assert {tuple(sorted(each)) for each in passes} == {tuple(range(50))}


def test_a_far_step_is_found_at_once():
    loader = NamedDataLoader(mix_of({"a": 3, "b": 1}, "never"), 64, shuffle=True, seed=0)
    assert torch.bincount(loader.batch_at(2**38) // 1000).tolist() == [48, 16]


@settings(max_examples=60, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.dictionaries(st.sampled_from("abc"), st.integers(1, 4), min_size=1),
            st.integers(2, 9),
            st.integers(1, 3),
            st.integers(1, 9),
        ),
        min_size=2,
        max_size=4,
    )
)
def test_weights_sources_sizes_and_ranks_may_change_at_a_resume(stages):
    seen, state = [], None
    for weights, size, count, steps in stages:
        for rank in range(count):
            options = {"shuffle": True, "ranks": (rank, count), "index": "id"}
            loader = NamedDataLoader(mix_of(weights), size, **options)
            if state is not None:
                loader.load_state_dict(state)
                loader.set_epoch(0)
            taken = flat(batch[index >= 0] for batch, index in itertools.islice(loader, steps))
            assert {"abc"[number // 1000] for number in taken} <= set(weights)
            seen += taken
        state = json.loads(json.dumps(loader.state_dict()))
        if state["epoch"]:
            break
    # Each source has given the start of its own order, with no gap and no repeat.
    for at, name in enumerate("abc"):
        own = [number for number in seen if number // 1000 == at]
        order = flat(NamedDataLoader(mix_of({name: 1}), 8, shuffle=True, ranks=(0, 1)))
        assert sorted(own) == sorted(order[: len(own)])


@pytest.mark.parametrize("workers", [0, 2])
def test_without_a_seed_the_state_holds_the_order(workers):
    def make():
        return NamedDataLoader(mix_of({"a": 1, "b": 2}), 4, shuffle=True, num_workers=workers)

    loader, later = make(), make()
    batches = iter(loader)
    first = flat(itertools.islice(batches, 5))
    later.load_state_dict(loader.state_dict())
    rest = flat(batches)
    assert flat(later) == rest
    assert flat(loader) != first + rest


def test_a_state_is_refused_where_the_mix_is_read_in_lanes():
    loader = NamedDataLoader(mix_of({"a": 1}), 4)
    list(itertools.islice(loader, 2))
    with_files = Mix({"a": (range(50), 1), "b": (Shards(["b"], lambda _: range(9)), 1)})
    with pytest.raises(ValueError, match="use of Shards"):
        NamedDataLoader(with_files, 4).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("as_files", [False, True])
def test_mixes_nest(as_files):
    python = Shards(["a"], lambda _: [{"n": 0}] * 900) if as_files else [{"n": 0}] * 900
    code = Mix({"python": (python, 3), "c": ([{"n": 1}] * 90, 1)}, until="never", key="language")
    mix = Mix({"code": (code, 1), "web": ([{"n": 2, "language": ""}] * 2000, 1)}, key="source")
    loader = NamedDataLoader(mix, 50, shuffle=True, as_list=True)
    counts = Counter(tuple(sample.values()) for batch in loader for sample in batch)
    expected = {(0, "python", "code"): 1500, (1, "c", "code"): 500, (2, "", "web"): 2000}
    assert counts == pytest.approx(expected, rel=0.02)
    assert list(loader.stats().sources) == ["code/c", "code/python", "web"]


def test_a_bad_sample_counts_once_however_many_passes_meet_it():
    def make():
        mix = Mix({"small": (Calls(lambda i: 6 // (i - 2), 5), 1)}, until="never")
        return NamedDataLoader(mix, 3, shuffle=True, seed=0, max_skipped=1)

    loader, later = make(), make()
    assert len(list(itertools.islice(loader, 30))) == 30
    assert [repr(index) for index, _ in loader.stats().skipped] == ["2 of 'small'"]
    later.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert len(list(itertools.islice(later, 30))) == 30


def test_an_endless_mix_of_bad_samples_raises():
    loader = NamedDataLoader(Mix({"a": ([None] * 3, 1)}, until="never"), 2, max_skipped=20)
    with pytest.raises(Exception, match="of 'a' is None"):
        next(iter(loader))


def test_an_empty_source_and_an_endless_wait_are_refused():
    with pytest.raises(ValueError, match="'b' has no samples"):
        Mix({"a": (range(3), 1), "b": ([], 1)})
    with pytest.raises(ValueError, match=r"before 'b' has been read once.*weight"):
        Mix({"a": (range(3), 1), "b": (range(3), 1e-15)}, until="all")
    assert len(Mix({"a": (range(3), 1), "b": ([], 0), "c": (range(3), 1e-15)})) == 3


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stock_loader_gets_the_same_samples(workers):
    mix = mix_of({"a": 1, "b": 2}, "all")
    ours = flat(NamedDataLoader(mix, 4))
    assert sorted(flat(DataLoader(mix, 4, num_workers=workers))) == sorted(ours)


def packed(dataset, **options):
    """Packing makes it a Mix in lanes. A row holds one sample."""
    options |= {"shuffle": True, "seed": 0, "index": "id", "names": {...: ("t",)}}
    return NamedDataLoader(Mix({"a": (dataset, 1)}, until="never"), 4, pack=Pack("t", 1), **options)


def test_in_lanes_too_each_pass_has_a_new_order():
    loader, later = (packed([{"x": [n]} for n in range(64)]) for _ in range(2))
    batches = iter(loader)
    seen = list(itertools.islice(batches, 16 * 20))
    assert all(batch["x"].flatten().tolist() == batch["id"].tolist() for batch in seen)
    assert len({tuple(batch["id"].tolist()) for batch in seen}) > 300
    assert Counter(flat(batch["id"] for batch in seen)) == dict.fromkeys(range(64), 20)
    later.load_state_dict(loader.state_dict())
    assert all(
        a["id"].equal(b["id"]) for a, b in itertools.islice(zip(later, batches, strict=True), 40)
    )


def test_in_lanes_too_a_bad_sample_counts_once():
    loader = packed(Calls(lambda i: {"x": [6 // (i - 2)]}, 20), max_skipped=1)
    assert len(list(itertools.islice(loader, 100))) == 100
    assert [index for index, _ in loader.stats().skipped] == [2]
    with pytest.raises(Exception, match="'a' has no samples that can be read"):
        next(iter(packed([None] * 3, max_skipped=20)))
