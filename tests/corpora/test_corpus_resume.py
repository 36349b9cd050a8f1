"""A corpus resumes on any hardware, with nothing repeated or lost."""

import io
import shutil
import warnings

import pytest
import torch
from corpora import (
    ids,
    in_any_order,
    loaders_of,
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


@pytest.mark.filterwarnings("ignore:the state lacks", "ignore:this epoch has", "ignore:the loaded")
@settings(max_examples=20)
@given(
    batching=st.sampled_from(list(BATCHINGS)),
    first_ranks=st.sampled_from([1, 2, 4, 8]),
    stops=st.lists(
        st.tuples(st.integers(1, 9), st.sampled_from([1, 2, 3, 4, 8, 10]), st.booleans()),
        min_size=1,
        max_size=3,
    ),
)
def test_any_ranks_go_on_from_all_states_or_from_the_first(
    mixed, unbroken, batching, first_ranks, stops
):
    options = {"names": NAMES, **BATCHINGS[batching]}
    loaders, batches = loaders_of(mixed, first_ranks, **options), []
    for steps, ranks, has_all in stops:
        batches += run(loaders, steps)
        states = [stored(loader.state_dict()) for loader in loaders]
        if all(state["epoch"] for state in states):
            break
        # A rank that has finished knows nothing of the steps that the others took after it.
        given = states if has_all or states[0]["epoch"] else states[0]
        loaders = loaders_of(mixed, ranks, **options)
        for loader in loaders:
            loader.load_state_dict(given)
    else:
        batches += run(loaders)
    assert in_any_order(batches) == in_any_order(unbroken[batching])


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

    corpus, costs = shards(tmp_path, [20] * 160, read=counting), []
    for steps in (16, 700):
        first, second = (loaders_of(corpus, 1) for _ in range(2))
        run(first, steps)
        second[0].load_state_dict(state := first[0].state_dict())
        records.clear()
        run(second, 8)
        costs.append(len(records))
        assert "not for" not in repr(state)
        assert len(repr(state)) < 5000
    assert max(costs) <= 8 * (20 + 3 * 8)


def resumed(before, after, steps=9, **options):
    first, second = loaders_of(before, 1), loaders_of(after, 1, **options)
    head = run(first, steps)
    second[0].load_state_dict(first[0].state_dict())
    return head, second


def test_a_changed_list_of_files_is_an_error(tmp_path):
    files = write_files(tmp_path / "a", [30] * 4)
    other = write_files(tmp_path / "b", [31] * 4)
    for changed in (files[1:], [*files[:3], other[0]], other):
        with pytest.raises(ValueError, match="list of files"):
            resumed(Shards(files, read_lines), Shards(changed, read_lines))


def test_a_corpus_may_move(tmp_path):
    before = shards(tmp_path / "a", [30] * 4)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    head, second = resumed(before, Shards((tmp_path / "b").iterdir(), read_lines, window=8))
    assert sorted(ids(head + run(second))) == list(range(120))


@pytest.mark.parametrize(
    ("options", "text"),
    [({"shuffle": False}, "shuffle"), ({"seed": 1}, "seed"), ({"batch_size": 5}, "batch size")],
)
def test_other_options_are_an_error(tmp_path, options, text):
    corpus = shards(tmp_path, [30] * 4)
    with pytest.raises(ValueError, match=text):
        resumed(corpus, corpus, **options)


def test_another_window_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="window"):
        resumed(shards(tmp_path, [99]), shards(tmp_path, [99], window=9))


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


def test_ranks_that_do_not_divide_the_lanes_get_a_warning(tmp_path):
    corpus = shards(tmp_path, [99])
    first, second = loaders_of(corpus, 1), loaders_of(corpus, 3)
    run(first, 2)
    second[0].load_state_dict(first[0].state_dict())
    with pytest.warns(UserWarning, match="8 lanes, which 3 ranks cannot share"):
        iter(second[0])
