"""A corpus resumes on any hardware, with nothing repeated or lost."""

import io
import itertools
import shutil
import warnings

import pytest
import torch
from corpora import (
    ids,
    in_any_order,
    loaders_of,
    numbered,
    read_documents,
    read_lines,
    run,
    shards,
    write_files,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from namedloader import Budget, Mix, NamedDataLoader, Pack, Shards

NAMES = {"tokens": ("time",)}
BATCHINGS = {
    "count": {"pad": "time"},
    "budget": {"pad": "time", "batch_size": 1, "budget": Budget("time", 60, window=12, jitter=0.2)},
    "split": {"batch_size": 2, "pack": Pack("time", 8, positions="at", value=-1)},
    "whole": {"batch_size": 2, "pack": Pack("time", 32, split=False, value=-1)},
}


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    web = shards(folder / "web", [70, 5, 0, 45], read=read_documents, window=4)
    code = shards(folder / "code", [30], first=1000, read=read_documents, window=4)
    rows = list(read_documents(write_files(folder / "rows", [20], 2000)[0]))
    return Mix({"web": (web, 3), "code": (code, 1), "rows": (rows, 1)}, until="all", key="from")


@pytest.fixture(scope="module")
def unbroken(mixed):
    return {k: run(loaders_of(mixed, 1, names=NAMES, **each)) for k, each in BATCHINGS.items()}


@pytest.mark.filterwarnings("ignore:the state lacks", "ignore:the loaded")
@settings(max_examples=12)
@given(
    batching=st.sampled_from(list(BATCHINGS)),
    first_ranks=st.sampled_from([1, 2, 4]),
    stops=st.lists(st.tuples(st.integers(1, 5), st.integers(1, 4)), min_size=1, max_size=2),
)
def test_the_first_ranks_state_gives_what_all_states_give(mixed, batching, first_ranks, stops):
    def batches(pick):
        options = {"names": NAMES, **BATCHINGS[batching]}
        loaders, found = loaders_of(mixed, first_ranks, **options), []
        for steps, ranks in stops:
            found += run(loaders, steps)
            states = [stored(loader.state_dict()) for loader in loaders]
            if any(state["epoch"] for state in states):
                return found
            loaders = loaders_of(mixed, ranks, **options)
            for loader in loaders:
                loader.load_state_dict(pick(states))
        return found + run(loaders)

    assert batches(list) == batches(lambda states: states[0])


@pytest.mark.parametrize("batching", ["count", "budget", "split"])
def test_ranks_that_divide_the_lanes_go_on_with_the_same_batches(mixed, unbroken, batching):
    first, later = (loaders_of(mixed, n, names=NAMES, **BATCHINGS[batching]) for n in (1, 4))
    run(first, 4)
    for loader in later:
        loader.load_state_dict(first[0].state_dict())
    assert in_any_order(run(later, 3)) == in_any_order(unbroken[batching][4:16])


@pytest.mark.parametrize("batching", BATCHINGS)
def test_other_workers_go_on_with_the_same_batches(mixed, unbroken, batching):
    batches, state = [], None
    for workers, steps in [(2, 5), (0, 9), (3, None)]:
        (loader,) = loaders_of(mixed, 1, names=NAMES, num_workers=workers, **BATCHINGS[batching])
        if state is not None:
            loader.load_state_dict(state)
        batches += run([loader], steps)
        state = stored(loader.state_dict())
    assert batches == unbroken[batching]


def test_only_a_state_that_lacks_lanes_is_replayed(tmp_path):
    corpus = shards(tmp_path, [40] * 4)
    first, own, listed, replayed = (loaders_of(corpus, 2) for _ in range(4))
    run(first, 5)
    states = [loader.state_dict() for loader in first]
    for rank in range(2):
        own[rank].load_state_dict(states[rank])
        listed[rank].load_state_dict(states)
        replayed[rank].load_state_dict(states[0])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        rest = run(own)
        assert run(listed) == rest == run(loaders_of(corpus, 2))[10:]
    with pytest.warns(UserWarning, match="read again from its start"):
        assert run(replayed) == rest


@pytest.mark.parametrize("steps", [0, 3, None])
def test_the_next_epoch_follows_without_a_seed_too(tmp_path, steps):
    corpus = shards(tmp_path, [20, 30])
    whole = NamedDataLoader(corpus, 4, shuffle=True)
    expected = run([whole]) + run([whole])
    torch.manual_seed(0)
    first, second = (NamedDataLoader(corpus, 4, shuffle=True) for _ in range(2))
    batches = run([first], steps)
    state = first.state_dict()
    torch.manual_seed(99)
    second.load_state_dict(state)
    while len(batches) < len(expected):
        batches += run([second])
    assert batches == expected


def test_a_late_resume_reads_and_stores_no_more_than_an_early_one(tmp_path):
    records = []

    def counting(path):
        for record in read_lines(path):
            records.append(record)
            yield record | {"text": "not for the state"}

    corpus, costs = shards(tmp_path, [20] * 160, read=counting, interleave=2), []
    for steps in (16, 700):
        first, second = (loaders_of(corpus, 1) for _ in range(2))
        run(first, steps)
        second[0].load_state_dict(state := first[0].state_dict())
        records.clear()
        run(second, 8)
        costs.append(len(records))
        assert "not for" not in repr(state)
        assert len(repr(state)) < 9000
    assert max(costs) <= 8 * 2 * 2 * 20


def resumed(before, after, steps=9, **options):
    first, second = loaders_of(before, 1), loaders_of(after, 1, **options)
    head = run(first, steps)
    second[0].load_state_dict(first[0].state_dict())
    return head, second


def test_a_changed_list_of_files_is_an_error(tmp_path):
    files = write_files(tmp_path / "a", [30] * 4)
    other = write_files(tmp_path / "b", [31] * 4)
    for changed in (files[1:], [*files[:3], other[0]], other):
        with pytest.raises(ValueError, match="digest of the files"):
            resumed(Shards(files, read_lines), Shards(changed, read_lines))


def test_a_corpus_may_move(tmp_path):
    before = shards(tmp_path / "a", [30] * 4)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    head, second = resumed(before, Shards((tmp_path / "b").iterdir(), read_lines, window=8))
    assert sorted(ids(head + run(second))) == list(range(120))


@pytest.mark.parametrize(
    ("options", "text"),
    [({"shuffle": False}, "shuffle"), ({"seed": 1}, "seed")],
)
def test_other_options_are_an_error(tmp_path, options, text):
    corpus = shards(tmp_path, [30] * 4)
    with pytest.raises(ValueError, match=text):
        resumed(corpus, corpus, **options)


@pytest.mark.parametrize("damage", [lambda path: path.write_text(""), lambda path: path.unlink()])
def test_a_file_that_has_lost_a_saved_window_is_an_error_even_with_max_skipped(tmp_path, damage):
    corpus = shards(tmp_path, [200])
    _, second = resumed(corpus, corpus, max_skipped=99)
    damage(tmp_path / "part-000.jsonl")
    with pytest.raises(RuntimeError, match=r"has changed since.*part-000"):
        run(second)


def test_changed_weights_take_effect_from_there(tmp_path):
    a, b = shards(tmp_path / "a", [900]), shards(tmp_path / "b", [900], first=1000)
    head, second = resumed(Mix({"a": (a, 9), "b": (b, 1)}), Mix({"a": (a, 1), "b": (b, 9)}), 50)
    head, rest = ids(head), ids(run(second, 100))
    assert sum(n < 1000 for n in head) == pytest.approx(180, abs=6)
    assert sum(n < 1000 for n in rest) == pytest.approx(40, abs=6)
    assert len({*head, *rest}) == 600


def test_states_of_different_epochs_are_refused(tmp_path):
    corpus = shards(tmp_path, [99])
    loaders = loaders_of(corpus, 2)
    loaders[1].set_epoch(3)
    run(loaders, 2)
    with pytest.raises(ValueError, match="another epoch"):
        loaders[0].load_state_dict([loader.state_dict() for loader in loaders])


@pytest.mark.parametrize("read", [None, lambda path: map(bytes.strip, open(path, "rb"))])  # noqa: SIM115
def test_records_that_have_changed_places_are_an_error(tmp_path, read):
    def loader():
        return NamedDataLoader(Shards(tmp_path, read), 1000, collate_fn=len)

    lines = [f"{n:06}\n" for n in range(40_000)]
    (tmp_path / "a.txt").write_text("".join(lines))
    first = loader()
    list(itertools.islice(first, 24))
    lines[20_001], lines[20_002] = lines[20_002], lines[20_001]
    (tmp_path / "a.txt").write_text("".join(lines))
    (later := loader()).load_state_dict(first.state_dict())
    with pytest.raises(RuntimeError, match=r"a\.txt gives other records"):
        next(iter(later))


def test_urls_may_be_signed_again():
    def loader(token):
        urls = [f"https://host.invalid/{n}?token={token}" for n in range(12)]
        return NamedDataLoader(Shards(urls, lambda url: range(10)), 4)

    first, later = loader("monday"), loader("tuesday")
    list(itertools.islice(first, 5))
    later.load_state_dict(first.state_dict())
    assert len(list(later)) == 25


def test_a_ranks_state_does_not_grow_with_the_number_of_ranks():
    def size(ranks):
        loader = NamedDataLoader(
            numbered([9] * 4 * ranks), shuffle=True, ranks=(0, ranks), uneven="keep"
        )
        list(itertools.islice(loader, 8))
        return len(repr(loader.state_dict()))

    assert size(1024) < 1.2 * size(16)
