"""What real libraries return, with no collate_fn of our own, against what their collators give."""

import itertools

import datasets
import pytest
import torch
import torchvision
import transformers
from huggingface_hub.constants import HF_HOME
from torch_geometric.data import Batch, Data
from torchvision import tv_tensors
from torchvision.transforms import v2

import snippets
from namedloader import Concat, NamedDataLoader, Pad, named, unnamed
from support import ROOT, Calls, assert_same, run_python, warned

TEXTS = ["Names last.", "A much longer sentence needs no padding at all.", "Hi", "One more, then."]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")


def tokenized(encode):
    return datasets.Dataset.from_dict({"text": TEXTS}).map(encode, remove_columns="text")


def test_like_the_collator_with_padding(tokenizer, workers):
    dataset = tokenized(lambda row: tokenizer(row["text"]))
    pad = Pad("time", value={"input_ids": tokenizer.pad_token_id}, multiple_of=8)
    (batch,) = NamedDataLoader(dataset, 4, names={...: ("time",)}, pad=pad, num_workers=workers)
    theirs = transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8)(list(dataset))
    assert_same(unnamed(batch), dict(theirs))


def test_like_the_collator_for_seq2seq(tokenizer, workers):
    dataset = tokenized(lambda row: tokenizer(row["text"], text_target=row["text"][:9]))
    names, pad = {...: ("time",), "labels": ("target",)}, ["time", Pad("target", value=-100)]
    (batch,) = NamedDataLoader(dataset, 4, names=names, pad=pad, num_workers=workers)
    assert_same(unnamed(batch), dict(transformers.DataCollatorForSeq2Seq(tokenizer)(list(dataset))))


def test_like_the_collator_with_flattening(tokenizer, workers):
    def encode(row):
        ids = tokenizer(row["text"])["input_ids"]
        return {"input_ids": ids, "labels": [-100, *ids[1:]]}

    dataset = tokenized(encode)
    concat = Concat("time", positions="position_ids", offsets="cu_seq_lens_q")
    (batch,) = NamedDataLoader(
        dataset, 4, names={...: ("time",)}, concat=concat, num_workers=workers
    )
    theirs = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(list(dataset))
    assert_same(unnamed(batch), {key: theirs[key].squeeze(0) for key in batch})


@pytest.mark.parametrize("form", [None, "numpy", "torch"])
def test_a_hugging_face_table_gives_what_stock_does(form, workers):
    columns = {
        "n": [1, 2, 3],
        "x": [0.5] * 3,
        "row": [[1, 2]] * 3,
        "text": list("abc"),
        "inner": [{"k": 1}] * 3,
    }
    dataset = datasets.Dataset.from_dict(columns).with_format(form)
    ours = list(NamedDataLoader(dataset, 2, num_workers=workers))
    assert_same(ours, list(torch.utils.data.DataLoader(dataset, 2)))


@pytest.mark.parametrize("count", [3, 6, 7])
def test_a_hugging_face_stream_resumes_from_its_own_state(workers, count):
    def make():
        stream = datasets.Dataset.from_dict({"n": range(20)}).to_iterable_dataset(num_shards=4)
        return NamedDataLoader(stream, 3, num_workers=workers, persistent_workers=workers > 0)

    def numbers(batches):
        return [batch["n"].tolist() for batch in batches]

    loader, later, expected = make(), make(), numbers(make())
    first = numbers(itertools.islice(loader, count))
    later.load_state_dict(loader.state_dict())
    with warned() as texts:
        assert first + numbers(later) == expected
    assert numbers(later) == expected
    assert ["gets no batch" in text for text in texts] == [True] * (first == expected)


def scene(index):
    image = tv_tensors.Image(torch.randint(256, (3, 40 + 8 * index, 64), dtype=torch.uint8))
    boxes = tv_tensors.BoundingBoxes(
        [[2, 2, 20, 30]] * (index + 1), format="XYXY", canvas_size=image.shape[1:]
    )
    transform = v2.Compose([v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)])
    return transform(image, {"boxes": boxes, "labels": torch.ones(index + 1, dtype=torch.int64)})


def test_a_detector_trains(workers):
    options = {"names": (("c", "h", "w"),), "pad": ("h", "w"), "as_list": 1, "num_workers": workers}
    ((images, targets),) = NamedDataLoader(Calls(scene, 2), 2, **options)
    assert images.sizes == {"batch": 2, "c": 3, "h": 48, "w": 64}
    assert [tuple(target["boxes"].canvas_size) for target in targets] == [(40, 64), (48, 64)]
    model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None, num_classes=2, min_size=64, max_size=64
    )
    loss = sum(model(images, targets).values())
    loss.backward()
    assert loss.isfinite()


def test_like_pyg(workers):
    graphs = [
        {
            "x": torch.randn(n, 3),
            "edge_index": torch.randint(n, (2, e)),
            "edge_attr": torch.randn(e),
        }
        for n, e in [(3, 4), (1, 0), (5, 2)]
    ]
    names = {"x": ("node", "f"), "edge_index": ("end", "edge"), "edge_attr": ("edge",)}
    concat = [Concat("node", index="batch", offsets="ptr", shift="edge_index"), "edge"]
    (batch,) = NamedDataLoader(graphs, 3, names=names, concat=concat, num_workers=workers)
    theirs = Batch.from_data_list([Data(**graph) for graph in graphs])
    assert {key: value.tolist() for key, value in batch.items()} == {
        k: v.tolist() for k, v in theirs
    }


@pytest.mark.parametrize("module", [torchvision.transforms, v2])
@pytest.mark.parametrize("name", ["Resize", "CenterCrop", "RandomCrop", "RandomResizedCrop"])
@pytest.mark.parametrize("sizes", [{"c": 3}, {"c": 1}, {"batch": 2, "c": 3}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_resizing_and_cropping_keep_names(module, name, sizes, dtype):
    image = named(torch.ones(*sizes.values(), 16, 16, dtype=dtype), *sizes, "h", "w")
    assert getattr(module, name)((8, 8))(image).names == image.names


def test_the_recipes(tmp_path):
    # The indexes go to a cache of their own, while the tokenizer stays in the user's.
    caches = {"XDG_CACHE_HOME": str(tmp_path), "HF_HOME": HF_HOME}
    output = run_python(snippets.__file__, ROOT / "docs" / "recipes.rst", cwd=tmp_path, **caches)
    assert output == "0 failures\n"
