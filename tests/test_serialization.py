import collections
import copy
import errno
import io
import pickle
import pickletools
import threading
from pathlib import Path

import pytest
import torch

from namedloader import (
    Check,
    Concat,
    NamedTensor,
    Pad,
    dumps,
    load,
    loads,
    named,
    named_collate,
    names_of,
    save,
    unnamed,
)
from namedloader.tensor import pickling
from support import CARRIERS, HAS_NATIVE, assert_named, assert_same, with_names

DATA = Path(__file__).with_name("data")


class Payload:
    pass


class Volume(NamedTensor):
    pass


class Foreign(torch.Tensor):
    pass


def through_file(value, write=save, read=load):
    file = io.BytesIO()
    write(value, file)
    file.seek(0)
    return read(file)


WAYS = [through_file, lambda value: loads(dumps(value))]


@pytest.mark.parametrize("again", WAYS)
@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint16, torch.float8_e5m2, torch.complex64])
def test_names_and_attributes_in_any_nesting(again, carrier, dtype):
    tensor, plain = with_names(carrier, torch.ones(2, 3).to(dtype).T, "a", None), torch.ones(1)
    tensor.features, plain.mask = "edges", with_names(carrier, torch.zeros(1), "m")
    value = {"list": [(tensor,)], "ordered": collections.OrderedDict(p=plain), "twice": tensor}
    result = again(value)
    assert_same(result, value)
    assert result["twice"] is result["list"][0][0]
    assert result["twice"].features == "edges"
    assert_named(result["ordered"]["p"].mask, carrier, "m")


@pytest.mark.parametrize("again", WAYS)
def test_views_conjugates_and_requires_grad(again):
    data = torch.tensor([1j, 2j])
    value = [named(data, "x"), named(data[1:], "y"), named(data.conj(), "x")]
    value.append(named(torch.ones(1), "w").requires_grad_())
    result = again(value)
    assert_same(result, value)
    assert (result[3].requires_grad, result[3].is_leaf) == (True, True)
    if again is through_file:  # Plain pickle does not keep views together either.
        result[0].zero_()
        assert result[1].item() == 0


def test_subclasses():
    value = [torch.ones(1).as_subclass(Volume).rename("x"), torch.ones(1).as_subclass(Foreign)]
    assert_same(loads(dumps(value)), value)
    with torch.serialization.safe_globals([Volume, Foreign]):
        assert_same(through_file(value), value)


def test_torchs_own_save_and_load():
    tensor = named(torch.ones(2), "x")
    tensor.features = "edges"
    result = through_file(tensor, torch.save, torch.load)
    assert_same(result, tensor)
    assert result.features == "edges"


def test_map_location(tmp_path):
    save(named(torch.ones(2), "x"), tmp_path / "a.pt")
    result = load(tmp_path / "a.pt", map_location="meta")
    assert (result.is_meta, result.names) == (True, ("x",))


def test_loading_is_weights_only_by_default(tmp_path):
    tensor = torch.ones(1)
    tensor.payload = Payload()
    save(tensor, tmp_path / "a.pt")
    with pytest.raises(pickle.UnpicklingError, match="weights_only"):
        load(tmp_path / "a.pt")
    assert type(load(tmp_path / "a.pt", weights_only=False).payload) is Payload


@pytest.mark.parametrize(
    "read",
    [lambda: load(DATA / "format_1.pt"), lambda: loads((DATA / "format_1.pickle").read_bytes())],
)
def test_format_1_still_opens(read):
    stored = read()
    assert_same(stored["named"], named(torch.arange(6.0).view(2, 3), "row", None))
    assert_same(stored["uint16"], named(torch.tensor([1, 60000], dtype=torch.uint16), "x"))
    assert_same(stored["plain"], torch.ones(2))
    assert (stored["named"].features, stored["plain"].unit) == ("edges", {"scale": 2})
    assert isinstance(stored["parameter"], torch.nn.Parameter)
    assert stored["parameter"].names == ("f",)
    assert_named(stored["native"][0], "native" if HAS_NATIVE else "named", "a", "b")
    assert unnamed(stored["native"][0]).tolist() == [[1, 2]]


def test_format_1_from_torch_save_still_opens():
    stored = torch.load(DATA / "format_1_torch_save.pt")
    assert (stored.names, stored.features, stored.sum().item()) == (("row", None), "edges", 15)


def test_the_format_names_no_private_module_of_ours():
    data = dumps(torch.nn.Parameter(named(torch.ones(1), "x")))
    words = {word for _, word, _ in pickletools.genops(data) if "namedloader" in str(word)}
    assert words == {"namedloader.serialization"}


def test_a_newer_format_is_a_clear_error(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pickling, "FORMAT_VERSION", 2)
        save(named(torch.ones(1), "x"), tmp_path / "a.pt")
    with pytest.raises(RuntimeError, match=r"format 2.*Upgrade namedloader"):
        load(tmp_path / "a.pt")


@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.99])
def test_a_truncated_file_is_a_clear_error(tmp_path, kept):
    whole = (DATA / "format_1.pt").read_bytes()
    (tmp_path / "a.pt").write_bytes(whole[: int(kept * len(whole))])
    with pytest.raises(RuntimeError, match=r"a\.pt: it is truncated"):
        load(tmp_path / "a.pt")


def test_a_failed_save_leaves_the_file_whole(tmp_path):
    save(torch.ones(1), tmp_path / "a.pt")
    with pytest.raises(TypeError, match="cannot pickle"):
        save([torch.zeros(1), threading.Lock()], tmp_path / "a.pt")
    assert load(tmp_path / "a.pt").item() == 1
    assert [path.name for path in tmp_path.iterdir()] == ["a.pt"]


def test_save_inside_nested_vmap(tmp_path):
    def inner(row):
        save({"row": named(row, "f"), "constant": torch.ones(1)}, tmp_path / "a.pt")
        return row

    data = torch.randn(2, 3, 4)
    torch.vmap(torch.vmap(inner, in_dims=1), in_dims=1)(data)
    stored = load(tmp_path / "a.pt")
    assert stored["row"].names == ("vmap0", "vmap1", "f")
    assert torch.equal(unnamed(stored["row"]), data.permute(1, 2, 0))
    assert_same(stored["constant"], torch.ones(1))


@pytest.mark.parametrize("mapped", [False, True])
def test_save_inside_grad(tmp_path, mapped):
    def loss(weight):
        save(weight * 2, tmp_path / "a.pt")
        return weight.square().sum()

    data, gradient = torch.randn(2, 3), torch.func.grad(loss)
    assert torch.equal((torch.vmap(gradient) if mapped else gradient)(data), data * 2)
    stored = load(tmp_path / "a.pt")
    assert names_of(stored) == ("vmap0" if mapped else None, None)
    assert torch.equal(unnamed(stored), data * 2)


@pytest.mark.parametrize("kept", [0, 3, 10, 21, 100, -1])
@pytest.mark.parametrize("is_zip", [True, False])
def test_truncated_bytes_are_a_clear_error(kept, is_zip):
    file = io.BytesIO()
    torch.save(torch.ones(900), file, _use_new_zipfile_serialization=is_zip)
    for cut in (kept, 4200 + kept):
        with pytest.raises(RuntimeError, match="the data: it is truncated"):
            load(io.BytesIO(file.getvalue()[: min(cut, file.tell() - 1)]), weights_only=is_zip)


def test_saving_where_rename_does_not_work(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    monkeypatch.setattr("os.replace", refuse)
    for value in (1, 2):
        save(torch.tensor(value), tmp_path / "a.pt")
    assert [load(path).item() for path in tmp_path.iterdir()] == [2]

    monkeypatch.setattr("shutil.copyfileobj", refuse)
    with pytest.raises(OSError, match="The data is whole in") as error:
        save(torch.tensor(3), tmp_path / "a.pt")
    (draft,) = tmp_path.glob(".*.tmp")
    assert (load(draft).item(), str(draft) in str(error.value)) == (3, True)


def test_options_pickled_by_release_0_1_still_work():
    stored = pickle.loads((DATA / "options_0_1.pickle").read_bytes())
    pad = Pad("time", value={"labels": -100}, multiple_of=2, mask="mask")
    assert (stored["pad"], stored["concat"]) == (pad, Concat("box", index="owner"))
    assert stored["check"] == Check(dtype=torch.int64, low=0, high=9)
    assert stored["function"] is named_collate
    assert stored["plain"]([named(torch.ones(1), "x")]).names == ("batch", "x")
    assert stored["unbatched"](torch.ones(1)).names == ("x",)
    sample = {"labels": torch.tensor([1]), "boxes": torch.ones(2)}
    batch = stored["full"]([sample])
    assert (batch["labels"].names, batch["labels"].tolist()) == (("n", "time"), [[1, -100]])
    assert (batch["mask"].tolist(), batch["owner"].tolist()) == ([[True, False]], [0, 0])
    with pytest.raises(RuntimeError, match="at most 9"):
        stored["full"]([sample | {"labels": torch.tensor([10])}])


def test_torch_save_writes_a_loss_as_a_plain_tensor():
    loss, file = named(torch.ones(2), "x").requires_grad_().sum(), io.BytesIO()
    torch.save({"best": loss}, file)
    assert b"namedloader" not in file.getvalue()
    assert_same(through_file(loss, torch.save, torch.load), torch.tensor(2.0))
    assert type(pickle.loads(pickle.dumps(loss))) is type(copy.copy(loss)) is NamedTensor
    loss.unit = "nats"
    assert through_file(loss, torch.save, torch.load).unit == "nats"


@pytest.mark.parametrize("again", WAYS)
def test_a_name_that_gives_way_still_does_once_loaded(again):
    result = again(named(torch.ones(2, 3), "a", "b").sum("b", keepdim=True))
    assert (result.names, result.refine_names("a", "c").names) == (("a", "b"), ("a", "c"))
    assert list(vars(result)) == ["_names"]


@pytest.mark.parametrize("again", [*WAYS, lambda value: loads(dumps(value, protocol=2))])
def test_a_named_scalar_comes_back_named(again):
    loss = named(torch.ones(2), "x").requires_grad_().sum()
    result = again({"best": loss})["best"]
    assert (type(result), result.names, result.item()) == (NamedTensor, (), 2)
    assert result.requires_grad
