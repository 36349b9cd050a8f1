"""Pack: rows that lose nothing, and extra fields that agree with them."""

import collections
import itertools

import numpy as np
import pytest
import torch
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler, IterableDataset, get_worker_info

from namedloader import Budget, Check, CollateError, NamedDataLoader, Pack, named, names_of, unnamed
from support import CARRIERS, assert_named, with_names

NAMES = {...: ("time",)}
EXTRAS = {"positions": "positions", "offsets": "offsets", "max_length": "longest", "mask": "mask"}


def documents(sizes, form=np.array):
    """Each token says which document it is in, and where."""
    tokens = [form(1000 * number + np.arange(size)) for number, size in enumerate(sizes, 1)]
    return [{"ids": each, "labels": each, "number": n} for n, each in enumerate(tokens, 1)]


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        info = get_worker_info()
        return iter(self.samples[info.id :: info.num_workers] if info else self.samples)


def tokens_in(batches):
    return [token for batch in batches for token in batch["ids"].flatten().tolist() if token > 0]


@settings(max_examples=60)
@given(
    sizes=st.lists(st.integers(0, 40), min_size=1, max_size=25).filter(any),
    length=st.integers(1, 12),
    rows=st.integers(1, 3),
    split=st.booleans(),
    form=st.sampled_from([np.array, torch.tensor, np.ndarray.tolist]),
    source=st.sampled_from([list, Stream]),
)
def test_rows_hold_every_element_and_the_extras_describe_them(
    sizes, length, rows, split, form, source
):
    length = length if split else max(length, *sizes)
    pack = Pack("time", length, split=split, first={"labels": -100}, value=-1, **EXTRAS)
    samples = documents(sizes, form)
    batches = list(NamedDataLoader(source(samples), rows, names=NAMES, pack=pack))
    expected = [int(token) for sample in samples for token in sample["ids"]]
    assert (list if split else sorted)(tokens_in(batches)) == expected
    assert [len(batch["ids"]) for batch in batches[:-1]] == [rows] * (len(batches) - 1)
    for batch in batches:
        assert batch["ids"].names == batch["positions"].names == ("batch", "time")
        assert (batch["offsets"].dtype, type(batch["longest"])) == (torch.int32, int)
        segments = [
            list(tokens)
            for row in batch["ids"].tolist()
            for _, tokens in itertools.groupby(row, lambda token: token // 1000)
        ]
        assert batch["offsets"].tolist() == [0, *itertools.accumulate(map(len, segments))]
        assert batch["longest"] == max(map(len, segments))
        flat = {
            key: unnamed(batch[key]).flatten().tolist() for key in ("positions", "labels", "mask")
        }
        assert flat["positions"] == [at for segment in segments for at in range(len(segment))]
        assert flat["mask"] == [token > 0 for segment in segments for token in segment]
        assert flat["labels"] == [
            t if at and t > 0 else -100 for s in segments for at, t in enumerate(s)
        ]
        assert {s[0] // 1000 for s in segments if s[0] > 0} <= set(batch["number"].tolist())
        assert split or all(s[0] < 0 or len(s) == sizes[s[0] // 1000 - 1] for s in segments)
    assert not split or all(batch["mask"].all() for batch in batches[:-1])


@pytest.mark.parametrize("sigma", [0.5, 1.0])
def test_whole_samples_fill_97_percent_of_their_rows(sigma):
    sizes = np.random.default_rng(0).lognormal(np.log(64), sigma, 3000).astype(int).clip(1, 512)
    samples = [np.ones(size, np.int8) for size in sizes]
    loader = NamedDataLoader(samples, 8, names=("time",), pack=Pack("time", 512, split=False))
    assert sizes.sum() / sum(batch.numel() for batch in loader) >= 0.97


@pytest.mark.filterwarnings("ignore:.*are swapped back")
@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize("split", [True, False])
def test_any_field_with_the_dimension_is_packed_in_its_own_layout(carrier, split, workers):
    mels = [torch.rand(2, size) + 1 for size in (3, 5, 4, 4)]
    samples = [
        (
            with_names(carrier, mel, "bin", "time"),
            with_names(carrier, mel[0].clone(), "time"),
            "text",
        )
        for mel in mels
    ]
    samples[1] = (with_names(carrier, mels[1].T, "time", "bin"), *samples[1][1:])
    pack = Pack("time", 6, split=split)
    batches = list(
        NamedDataLoader(samples, 1, pack=pack, names=[("bin", "time")], num_workers=workers)
    )
    for mel, energy, texts in batches:
        assert_named(mel, carrier, "batch", "bin", "time")
        assert torch.equal(unnamed(mel)[:, 0], unnamed(energy))
        assert set(texts) == {"text"}
    joined = torch.cat([unnamed(batch[0])[0] for batch in batches], 1)
    assert sorted(joined[:, joined[0] > 0].T.tolist()) == sorted(torch.cat(mels, 1).T.tolist())


def test_other_dimensions_are_padded_and_xarray_is_cut():
    arrays = [xarray.DataArray(np.ones((n, n)), dims=("x", "time")) for n in (3, 2)]
    datasets = [xarray.Dataset({"field": array}) for array in arrays]
    first, second = NamedDataLoader(datasets, pad="x", pack=Pack("time", 4))
    assert names_of(first["field"]) == ("batch", "x", "time")
    assert first["field"][0].tolist() == [[1, 1, 1, 1], [1, 1, 1, 1], [1, 1, 1, 0]]
    assert second["field"][0].tolist() == [[1, 0, 0, 0], [1, 0, 0, 0]]


def test_the_dataset_is_not_written_to():
    samples = documents([5, 5])
    list(NamedDataLoader(samples, names=NAMES, pack=Pack("time", 5, first=-100)))
    assert samples[0]["ids"][0] == 1000


@pytest.mark.filterwarnings("ignore:to find its place")
@pytest.mark.parametrize("source", [list, Stream])
@pytest.mark.parametrize("split", [True, False])
def test_it_resumes_within_a_sample(source, split, workers):
    def loader():
        dataset, pack = source(documents([7, 3, 11, 6, 9] * 6)), Pack("time", 11, split=split)
        shuffle = source is list
        return NamedDataLoader(
            dataset, 2, shuffle, names=NAMES, pack=pack, seed=0, num_workers=workers
        )

    first, second = loader(), loader()
    head = list(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert tokens_in([*head, *second]) == tokens_in(loader())
    assert (tokens_in(second) != tokens_in(loader())) == (source is list)


def test_ranks_divide_a_packed_dataset():
    samples, options = documents([7, 3, 11] * 20), {"pack": Pack("time", 8), "uneven": "keep"}
    loaders = [
        NamedDataLoader(samples, 2, True, names=NAMES, ranks=(r, 4), **options) for r in range(4)
    ]
    assert sorted(tokens_in(itertools.chain(*loaders))) == tokens_in(samples)


def test_drop_last_drops_only_a_batch_with_too_few_rows():
    options = {"names": NAMES, "pack": Pack("time", 4), "drop_last": True}
    counts = [len(tokens_in(NamedDataLoader(documents([n]), 2, **options))) for n in (12, 13)]
    assert counts == [8, 13]


@pytest.mark.parametrize("source", [list, Stream])
@pytest.mark.parametrize(
    ("bad", "options", "text"),
    [
        (documents([9])[0], {}, "sample 1 has size 9 along 'time', more than a row of 8"),
        ({"ids": [-5], "labels": [1], "number": 0}, {"check": {"ids": Check(low=0)}}, "sample 1"),
        ({"number": 0}, {}, "sample 1 has no such dimension"),
    ],
)
def test_a_bad_sample_is_an_error_that_max_skipped_passes_over(source, bad, options, text):
    good = documents([3, 4])
    dataset = source([good[0], bad, good[1]])
    options = options | {"names": NAMES, "pack": Pack("time", 8, split=False)}
    with pytest.raises(CollateError, match=text):
        list(NamedDataLoader(dataset, **options))
    with pytest.warns(UserWarning, match="sample 1 is skipped"):
        assert tokens_in(NamedDataLoader(dataset, max_skipped=1, **options)) == tokens_in(good)


@pytest.mark.parametrize("at", [0, 1, 2])
def test_fields_that_disagree_are_an_error_even_where_the_sample_is_cut(at):
    samples = documents([3, 3, 9])
    samples[at]["labels"] = samples[at]["labels"][:-1]
    with pytest.raises(CollateError, match=rf"\['labels'\].* in sample {at}"):
        next(iter(NamedDataLoader(samples, names=NAMES, pack=Pack("time", 8))))


def test_a_value_that_the_field_cannot_hold_is_an_error():
    samples = [{"labels": named(torch.ones(3, dtype=torch.int8), "time")}]
    with pytest.raises(CollateError, match="cannot hold"):
        list(NamedDataLoader(samples, pack=Pack("time", 3, first={"labels": -1000})))


def test_unsigned_tokens_are_widened_only_where_a_negative_value_needs_it():
    tokens = np.arange(40_000, 40_004, dtype=np.uint16)
    pack = Pack("time", 5, first={"labels": -100})
    (batch,) = NamedDataLoader([{"ids": tokens, "labels": tokens}], names=NAMES, pack=pack)
    assert (batch["ids"].dtype, batch["labels"].dtype) == (torch.uint16, torch.int64)
    assert batch["labels"].tolist() == [[-100, 40_001, 40_002, 40_003, -100]]


@pytest.mark.parametrize("kind", [dict, collections.UserDict])
def test_an_attention_mask_of_ones_is_left_out_and_any_other_is_refused(kind):
    samples = [kind(input_ids=[1, 2], attention_mask=mask) for mask in ([1, 1], [1, 0])]
    options = {"names": NAMES, "pack": Pack("time", 4, positions="position_ids")}
    (batch,) = NamedDataLoader(samples[:1], **options)
    assert (type(batch), list(batch)) == (kind, ["input_ids", "position_ids"])
    assert "attention_mask" in samples[0]
    with pytest.raises(CollateError, match="without padding") as caught:
        list(NamedDataLoader(samples, **options))
    assert caught.value.index == 1


@pytest.mark.parametrize(("source", "sizes"), [(list, None), (Stream, None), (list, [3, 9, 4])])
def test_truncate_keeps_the_beginning_of_a_long_sample(source, sizes):
    pack = Pack("time", 4, split=False, truncate=True, sizes=sizes)
    batches = NamedDataLoader(source(documents([3, 9, 4])), names=NAMES, pack=pack)
    assert sorted(tokens_in(batches)) == tokens_in(documents([3, 4, 4]))


@pytest.mark.parametrize("size", [100, 333, 999])
def test_a_shuffled_batch_of_eight_rows_holds_four_documents(size):
    samples, pack = documents([size] * 90), Pack("time", 16)
    batches = list(NamedDataLoader(samples, 8, True, names=NAMES, pack=pack, seed=0))
    counts = [len({token // 1000 for token in tokens_in([batch])}) for batch in batches]
    assert min(counts[: -size // 16]) >= 4  # Only the last documents lack company.
    assert sorted(tokens_in(batches)) == tokens_in(samples)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"batch_size": None}, "needs batch_size"),
        ({"budget": Budget("time", 9, sizes=[3])}, "needs batch_size"),
        ({"collate_fn": list}, "batch_transform="),
        ({"pad": "time"}, "is packed"),
        ({"sampler": DistributedSampler([1], 1, 0)}, "cannot follow a DistributedSampler"),
        ({"sampler": itertools.count()}, "count has no __len__"),
        ({"sampler": range(10**15)}, "gives 1,000,000,000,000,000"),
        ({"batch_size": 2**30}, "Lower batch_size"),
    ],
)
def test_what_cannot_be_packed_is_refused(options, text):
    with pytest.raises(ValueError, match=text):
        NamedDataLoader(documents([3]), pack=Pack("time", 4), **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Pack(4096, "time"),
        lambda: Pack("time", 0),
        lambda: Pack("time", 10**12),
        lambda: Pack("time", 4, positions=True),
        lambda: Pack("time", 4, positions="a", mask="a"),
        lambda: Pack("time", 4, first="labels"),
        lambda: Pack("time", 4, truncate=True),
        lambda: Pack("time", 4, positions="position_ids", mask="attention_mask"),
        lambda: NamedDataLoader([1], pack="time"),
    ],
)
def test_bad_arguments_are_refused(make):
    with pytest.raises((TypeError, ValueError), match=r"[Pp]ack|field|split=False|Rename"):
        make()


def test_a_sampler_chooses_the_samples_and_their_order():
    by_name = {name: {"ids": [ord(name)]} for name in "abcdef"}
    options = {"names": NAMES, "pack": Pack("time", 4)}
    assert tokens_in(NamedDataLoader(by_name, sampler=list("fbfa"), **options)) == list(b"fbfa")


def test_the_lanes_go_through_a_samplers_order_together():
    rows, sampler = [{"ids": [n]} for n in range(801)], range(800, 0, -1)
    loader = NamedDataLoader(
        rows, sampler=sampler, names=NAMES, pack=Pack("time", 10), ranks=(0, 1)
    )
    assert sorted(tokens_in(itertools.islice(loader, 8))) == list(range(721, 801))


def test_a_sampler_that_does_not_repeat_itself_cannot_resume():
    class Unrepeatable:
        def __len__(self):
            return 30

        def __iter__(self):
            return iter(np.random.default_rng().permutation(30).tolist())

    options = {"sampler": Unrepeatable(), "names": NAMES, "pack": Pack("time", 4)}
    first, later = (NamedDataLoader(documents([3] * 30), **options) for _ in range(2))
    next(iter(first))
    later.load_state_dict(first.state_dict())
    with pytest.raises(RuntimeError, match="did not repeat its order"):
        iter(later)


@pytest.mark.parametrize("options", [{"ranks": (0, 1)}, {"seed": 0}, {}], ids=str)
def test_a_generator_decides_the_order(options):
    def order(seed):
        shuffling = {"shuffle": True, "generator": torch.Generator().manual_seed(seed)}
        packing = {"names": NAMES, "pack": Pack("time", 4)}
        return tokens_in(NamedDataLoader(documents([1] * 64), **shuffling, **packing, **options))

    assert order(1) == order(1) != order(2)


def test_a_dataset_whose_getitems_returns_a_whole_batch_is_read_by_the_row():
    class Columns(list):
        def __getitems__(self, indices):
            return {"ids": [self[index]["ids"] for index in indices]}

    samples = documents([3, 4, 2])
    loader = NamedDataLoader(Columns(samples), names=NAMES, pack=Pack("time", 4))
    assert tokens_in(loader) == tokens_in(samples)
