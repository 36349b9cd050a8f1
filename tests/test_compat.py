"""`compat.enable()` cannot be undone, so each test has its own interpreter.

On torch up to 2.12 the same scripts run on native names, which shows that they are valid old code.
"""

import pytest

from support import START_METHODS, needs_native, run_python, write_script

OLD_CODE = """
    import pickle
    import torch
    import namedloader

    namedloader.compat.enable()
    zeros = torch.zeros
    namedloader.compat.enable()
    assert torch.zeros is zeros

    x = torch.ones(2, 3, names=("n", "c"))
    for make in (torch.zeros, torch.empty, torch.rand, torch.randn):
        assert make(2, 3, names=("n", None)).names == ("n", None)
    assert torch.full((2,), 1.0, names=["n"]).names == ("n",)
    assert torch.tensor([1], names=["n"]).names == ("n",)
    assert torch.ones(2, names=("n",), requires_grad=True).is_leaf

    plain = torch.ones(2, 3)
    assert type(plain) is torch.Tensor
    assert (plain.names, plain.has_names()) == ((None, None), False)
    assert plain.refine_names("a", ...).names == ("a", None)
    assert plain.rename("a", "b").align_to("b", "a").shape == (3, 2)
    assert plain.rename(None).names == plain.names
    assert plain.flatten(0, 1, "all").names == ("all",)
    plain.names = ("a", "b")
    assert plain.sum("b").names == ("a",)
    other = torch.ones(2)
    assert other.rename_("z") is other and other.names == ("z",)
    weight = torch.nn.Parameter(torch.ones(2))
    weight.names = ("f",)
    assert isinstance(weight, torch.nn.Parameter) and weight.names == ("f",)

    assert torch.sum(x, "c").tolist() == [3, 3]
    assert torch.mean(x, dim=["n"]).names == torch.select(x, "n", 0).names == ("c",)
    assert torch.transpose(x, "n", "c").names == ("c", "n")
    assert torch.cat([x, x], "c").shape == (2, 6)
    assert torch.flatten(x, ["n", "c"], "all").names == ("all",)
    assert torch.nn.functional.softmax(x, dim="c").names == ("n", "c")

    assert torch.flatten(input=x, dims=["n", "c"], out_dim="all").names == ("all",)
    assert torch.nn.Unflatten("c", (("p", 3), ("q", 1)))(x).names == ("n", "p", "q")
    assert x.diagonal(outdim="d", dim1="n", dim2="c").names == ("d",)

    with torch.device("meta"):
        assert torch.nn.Linear(1, 1).weight.is_meta

    class Other:
        handlers = {torch.cat: "joined"}

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return cls.handlers[func]

    assert torch.cat([Other()]) == "joined"
    assert pickle.loads(pickle.dumps(torch.cat)) is torch.cat
    assert torch.fx.symbolic_trace(lambda t: torch.sum(t, 0))(torch.ones(2)) == 2

    def total(t):
        return torch.sum(t, 0) + torch.zeros(3)

    runs = [torch.compile(total, backend="eager", fullgraph=True)]
    if hasattr(torch.jit, "script"):  # Torch 2.16 has none.
        runs.append(torch.jit.script(total))
    for run in runs:
        assert run(torch.ones(2, 3)).tolist() == [2, 2, 2]

    for name_it in (torch.Tensor.add_, torch.Tensor.copy_, lambda t, s: torch.mul(s, 2, out=t)):
        target = torch.zeros(2, 3)
        name_it(target, x)
        assert target.names == ("n", "c")
    total_so_far = torch.zeros(2, 3)
    total_so_far += x
    total_so_far[0] = x[0]
    assert total_so_far.names == ("n", "c")
    assert type(x.rename(None)) is type(x.clone().rename_(None)) is torch.Tensor
    assert torch.equal(x, x) and not x.equal(x.rename(None)) and not torch.equal(x, x.rename(c="d"))
    assert torch.tensor(x).names == ("n", "c")
    try:
        torch.tensor(x, names=("a", "b"))
    except RuntimeError:
        pass
    else:
        raise AssertionError("other names were accepted")
    from torch.fx.operator_schemas import normalize_function
    types = {"arg_types": (torch.Tensor, int), "normalize_to_only_use_kwargs": True}
    assert normalize_function(torch.cumsum, (x, 1), **types).kwargs["dim"] == 1

    if torch.__version__ >= "2.13":  # Native names refuse these.
        assert torch.ones(2, 3).unflatten(1, [("p", 3), ("q", 1)]).names == (None, "p", "q")
        assert torch.fft.fft2(x, dim=("n", "c")).names == ("n", "c")
        with torch.device("meta"):
            assert torch.ones(1, names=("n",)).is_meta
        by_name = torch.compile(lambda t: torch.sum(t * 2, "c"), backend="eager")
        assert by_name(x).names == ("n",)
    print("ran")
"""


def test_code_for_native_names_runs(tmp_path):
    assert run_python(write_script(tmp_path, OLD_CODE)).split() == ["ran"]


@pytest.mark.long
@pytest.mark.parametrize("method", START_METHODS)
def test_it_reaches_workers(tmp_path, method):
    script = f"""
        import torch
        import namedloader
        from support import Calls

        def sample(index):
            return torch.sum(torch.ones(2, 3, names=("a", "b")), "a")

        if __name__ == "__main__":
            namedloader.compat.enable()
            options = dict(num_workers=1, multiprocessing_context={method!r})
            for cls in (namedloader.NamedDataLoader, torch.utils.data.DataLoader):
                loader = cls(Calls(sample, 1), collate_fn=namedloader.named_collate, **options)
                print(*next(iter(loader)).names)
    """
    assert run_python(write_script(tmp_path, script)).splitlines() == ["batch b"] * 2


@needs_native
def test_it_does_nothing_where_torch_has_names():
    import torch

    from namedloader import compat

    before = dict(vars(torch)), dict(vars(torch.Tensor))
    compat.enable()
    for old, new in zip(before, (vars(torch), vars(torch.Tensor)), strict=True):
        assert [key for key in new if old.get(key) is not new[key]] == []
