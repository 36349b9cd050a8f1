"""Names from dataset to loop, for each carrier, start method and loader."""

import copy
import io

import pytest
import torch
from torch.utils.data import DataLoader

from namedloader import NamedDataLoader, NamedTensor, named_collate, names_of, unnamed
from support import (
    CARRIERS,
    START_METHODS,
    Pictures,
    assert_named,
    assert_pictures,
    loader_for,
    needs_native,
)


@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize("method", [None, *START_METHODS])
@pytest.mark.parametrize("cls", [NamedDataLoader, DataLoader])
def test_names_and_attributes_arrive(cls, carrier, method):
    assert_pictures(loader_for(cls, carrier, method), carrier)


def own_collate(samples):
    return {"first": samples[0]["image"], "all": named_collate(samples)}


@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize("method", START_METHODS)
def test_a_custom_collate_function(carrier, method):
    options = {"collate_fn": own_collate, "multiprocessing_context": method}
    batches = list(NamedDataLoader(Pictures(carrier), 4, num_workers=1, **options))
    assert_pictures([batch["all"] for batch in batches], carrier)
    assert type(batches[0]["all"]["image"]) in (torch.Tensor, NamedTensor)
    assert_named(batches[1]["first"], carrier, "channel", "pixel")
    assert batches[1]["first"].source == "scan4"


@pytest.mark.parametrize("carrier", CARRIERS)
def test_without_batching(carrier, workers):
    dataset = Pictures(carrier)
    for i, sample in enumerate(NamedDataLoader(dataset, None, num_workers=workers)):
        assert_named(sample["image"], carrier, "channel", "pixel")
        assert (sample["label"], sample["image"].source) == (i, f"scan{i}")
        assert torch.equal(unnamed(sample["image"]), dataset.data[i])
    assert i == len(dataset) - 1


@needs_native
def test_native_names_under_a_stock_loader_act_as_a_tensor():
    batch = named_collate([torch.ones(2, names=("x",))] * 2)
    assert type(batch + 1) is torch.Tensor
    assert f"{batch.sum():.1f}" == "4.0"
    assert "names=('batch', 'x')" in repr(batch)
    file = io.BytesIO()
    torch.save(batch, file)
    file.seek(0)
    for clone in (torch.load(file), copy.deepcopy(batch), torch.nn.Parameter(batch)):
        assert names_of(clone) == ("batch", "x")
