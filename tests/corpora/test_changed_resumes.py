"""A resume may change the ranks, the batch size, the row length, the weights and the sources."""

import collections
import contextlib
import itertools
import os
import random

import numpy as np
import pytest
from corpora import flat, loaders_of, numbered
from hypothesis import given, settings
from hypothesis import strategies as st

from namedloader import Mix, NamedDataLoader, Pack

pytestmark = pytest.mark.filterwarnings("ignore:the loaded state is from the last batch")


def tokens_of(number):
    """Each token says which document it is in, and where. A few documents are long."""
    return 1000 * (number + 1) + np.arange(number * 7 % 23 + 200 * (number % 31 == 0))


def all_tokens(numbers):
    return [int(token) for number in numbers for token in tokens_of(number)]


def packed(corpus, ranks, rows, length, **options):
    pack = Pack("time", length, value=-1)
    return loaders_of(corpus, ranks, rows, names=("time",), pack=pack, **options)


def take(loader, steps):
    """Go on after a worker's death."""
    batches, found = iter(loader), []
    while len(found) != steps:
        with contextlib.suppress(RuntimeError):
            if (batch := next(batches, None)) is None:
                break
            found.append(batch)
    return found


def through(stages):
    """Run each stage's loaders for its steps, from the states of the stage before it."""
    states, batches = None, []
    for loaders, steps in stages:
        for loader in loaders:
            if states is not None:
                loader.load_state_dict(states)
            batches += take(loader, steps)
        states = [loader.state_dict() for loader in loaders]
        if all(state["epoch"] for state in states):
            break
    return [token for token in flat(batches) if token >= 0]


HARDWARE = st.tuples(st.sampled_from([1, 2, 3, 5]), st.integers(1, 8), st.integers(3, 20))


@settings(max_examples=40)
@given(
    lengths=st.lists(st.sampled_from([0, 1, 2, 9, 30, 80]), min_size=1, max_size=9).filter(any),
    options=st.fixed_dictionaries({"window": st.integers(1, 40), "interleave": st.integers(1, 9)}),
    shuffle=st.booleans(),
    hardware=st.lists(HARDWARE, min_size=3, max_size=3),
    steps=st.integers(1, 12),
    is_rows=st.booleans(),
)
def test_each_token_comes_once(lengths, options, shuffle, hardware, steps, is_rows):
    corpus = numbered(lengths, transform=tokens_of, **options)
    corpus = list(map(tokens_of, range(sum(lengths)))) if is_rows else corpus
    stages = [packed(corpus, *each, shuffle=shuffle) for each in hardware]
    found = through(zip(stages, [steps, steps, None], strict=True))
    assert sorted(found) == all_tokens(range(sum(lengths)))


@settings(max_examples=4)
@given(
    hardware=st.lists(HARDWARE, min_size=3, max_size=3),
    fatal=st.sets(st.integers(0, 199), min_size=3, max_size=5),
)
def test_each_token_comes_once_though_workers_are_killed(tmp_path_factory, hardware, fatal):
    def transform(number):
        # Two deaths in one batch would make the loader give that lane up.
        if number in fatal and not (marks / str(number % 8)).exists():
            (marks / str(number % 8)).touch()
            os._exit(1)
        return tokens_of(number)

    marks, fatal = tmp_path_factory.mktemp("marks"), {60 * (n % 4) + n % 4 for n in fatal}
    corpus = numbered([120, 0, 3, 57, 1, 19], transform=transform, window=8)
    stages = [packed(corpus, min(n, 3), *rest, num_workers=2) for n, *rest in hardware]
    assert sorted(through(zip(stages, [4, 3, None], strict=True))) == all_tokens(range(200))
    assert any(marks.iterdir())


@pytest.mark.long
@settings(max_examples=15)
@given(hardware=st.lists(HARDWARE, min_size=4, max_size=4), by=st.sampled_from([None, "time"]))
def test_sources_come_and_go_and_no_token_is_repeated_or_lost(hardware, by):
    sources = {
        "a": numbered([90, 5, 200], 0, transform=tokens_of, window=16),
        "b": numbered([10] * 40, 1000, transform=tokens_of, interleave=4),
        "c": list(map(tokens_of, range(2000, 2400))),
    }
    weights = [{"a": 1, "b": 2}, {"b": 1, "c": 3}, {"a": 5, "b": 1, "c": 1}, {"a": 1}]
    mixes = [Mix({n: (sources[n], w) for n, w in each.items()}, by=by) for each in weights]
    stages = [packed(mix, *each) for mix, each in zip(mixes, hardware, strict=True)]
    found = through(zip(stages, [2, 2, 1, None], strict=True))
    assert len(found) == len(set(found))
    assert sorted(token for token in found if token < 10**6) == all_tokens(range(295))


@pytest.mark.long
@pytest.mark.parametrize(("before", "after"), [(2, 12), (16, 14), (8, 3)])
@pytest.mark.parametrize("lengths", [[9000], [700] * 13, [45] * 200], ids=len)
def test_every_rank_has_its_share(before, after, lengths):
    first, later = (loaders_of(numbered(lengths, window=16), n, 8) for n in (before, after))
    seen = [n for loader in first for n in flat(itertools.islice(loader, 400 // before))]
    states = [loader.state_dict() for loader in first]
    shares = [loader.load_state_dict(states) or flat(loader) for loader in later]
    assert sorted(itertools.chain(seen, *shares)) == list(range(sum(lengths)))
    assert min(map(len, shares)) > 0.85 * max(map(len, shares))


def test_an_endless_mix_keeps_its_passes_whole():
    mix = Mix({"a": (numbered([300, 500, 400]), 1)}, until="never")
    stages = [(loaders_of(mix, ranks, 10), steps) for ranks, steps in [(2, 80), (3, 40), (1, 200)]]
    counts = collections.Counter(collections.Counter(through(stages)).values())
    assert counts[4] > 0.9 * 1200 and counts.keys() <= {3, 4, 5}


def test_a_samplers_order_outlasts_other_ranks():
    rows, sampler = [[n] for n in range(9000)], range(8999, -1, -1)
    stages = [packed(rows, ranks, 1, 10, shuffle=None, sampler=sampler) for ranks in (2, 3)]
    found = through(zip(stages, [80, 80], strict=True))
    assert len(set(found)) == 4000 and min(found) > 4500


def test_a_random_transform_gives_the_same_tokens_after_a_resume():
    def transform(number):
        return [random.randrange(10**6) if number % 3 else 0 for _ in tokens_of(number)]

    (first,), (later,) = (
        packed(numbered([60, 70], transform=transform), 1, 2, 9) for _ in range(2)
    )
    batches = iter(first)
    list(itertools.islice(batches, 21))
    later.load_state_dict(first.state_dict())
    assert flat(later) == flat(batches)


def test_changed_options_need_the_states_of_all_ranks():
    first = loaders_of(numbered([99]), 2)
    list(itertools.islice(first[0], 3))
    with pytest.raises(ValueError, match="Load all ranks' states"):
        loaders_of(numbered([99]), 3, 5)[1].load_state_dict(first[0].state_dict())


@pytest.mark.parametrize(
    ("later", "text"),
    [(Mix({"b": (numbered([99]), 1)}), "its earlier name"), (numbered([99]), "use of a Mix")],
)
def test_a_source_under_another_name_is_refused(later, text):
    first = NamedDataLoader(Mix({"a": (numbered([99]), 1)}), 4)
    list(itertools.islice(first, 3))
    with pytest.raises(ValueError, match=text):
        NamedDataLoader(later, 4).load_state_dict(first.state_dict())
