"""Named tensors under autograd, optimizers, modes, transforms and the compiler."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from namedloader import NamedTensor, named, unnamed
from support import assert_trains_alike


class Volume(NamedTensor):
    pass


def test_a_cnn_with_batch_norm():
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Dropout(), nn.Flatten(), nn.Linear(36, 2))
    images = named(torch.randn(5, 3, 8, 8), "batch", "channel", "height", "width")
    assert assert_trains_alike(model, lambda m, x: m(x), images).names == ("batch", None)


def test_lstm():
    steps = named(torch.randn(2, 5, 3), "batch", "time", "feature")
    model = nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True)
    assert assert_trains_alike(model, lambda m, x: m(x)[0], steps).names == ("batch", "time", None)


@pytest.mark.parametrize("training", [True, False])
def test_transformer(training):
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).train(training)
    inputs = {
        "src": named(torch.randn(2, 5, 8), "batch", "source", "feature"),
        "tgt": named(torch.randn(2, 5, 8), "batch", "target", "feature"),
        "src_key_padding_mask": named(torch.arange(5).expand(2, 5) > 3, "batch", "source"),
    }
    inputs["memory_key_padding_mask"] = inputs["src_key_padding_mask"]
    output = assert_trains_alike(model, lambda m, x: m(**x), inputs)
    assert output.names == ("batch", "target", "feature")
    with torch.no_grad():
        expected = model.eval()(**unnamed(inputs))
        torch.testing.assert_close(unnamed(model(**inputs)), expected)


def test_gradients_are_plain():
    x = named(torch.ones(2, 3), "a", "b").requires_grad_()
    (x * x).sum("b").mean().backward()
    (grad,) = torch.autograd.grad((x**3).sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(grad.sum(), x)
    assert [type(t) for t in (x.grad, grad, second)] == [torch.Tensor] * 3
    assert [t.unique().item() for t in (x.grad, grad, second)] == [1, 3, 6]


@pytest.mark.parametrize(
    ("reentrant", "gradient_of"),
    [
        (True, lambda loss, x: loss.backward() or x.grad),
        (False, lambda loss, x: loss.backward() or x.grad),
        (False, lambda loss, x: loss.backward(inputs=[x]) or x.grad),
        (False, lambda loss, x: torch.autograd.backward(loss) or x.grad),
        (False, lambda loss, x: torch.autograd.grad(loss, x, materialize_grads=True)[0]),
    ],
)
def test_a_checkpointed_block_may_use_names(reentrant, gradient_of):
    x = named(torch.ones(2, 3), "a", "b").requires_grad_()
    loss = checkpoint(lambda t: (t * t).sum("b").square(), x, use_reentrant=reentrant).sum()
    assert gradient_of(loss, x).unique().item() == 12


def test_the_options_of_autograd():
    x, unused = (named(torch.ones(2), "a").requires_grad_() for _ in range(2))
    y = x * 3
    (y * y).backward(named(torch.ones(2), "a"), retain_graph=True, inputs=y)
    assert (y.grad.tolist(), x.grad) == ([6, 6], None)
    (rows,) = torch.autograd.grad(y, x, torch.eye(2), retain_graph=True, is_grads_batched=True)
    assert rows.tolist() == [[3, 0], [0, 3]]
    grads = torch.autograd.grad(y.sum(), [x, unused], materialize_grads=True)
    assert [grad.tolist() for grad in grads] == [[3, 3], [0, 0]]


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd, torch.func.hessian])
def test_jacobians_of_a_named_output(transform):
    x, weight = named(torch.randn(2, 3), "n", "f"), torch.randn(3)
    ours, plain = (transform(lambda w, t=t: (t * w).sin())(weight) for t in (x, unnamed(x)))
    torch.testing.assert_close(unnamed(ours), plain)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_a_named_parameter_trains(options):
    weights = [nn.Parameter(named(torch.ones(3), "f")), nn.Parameter(torch.ones(3))]
    module = nn.ParameterList(weights).double()
    optimizer = torch.optim.AdamW(module.parameters(), 0.1, **options)
    for _ in range(3):
        optimizer.zero_grad()
        sum(weight.square().sum() for weight in module).backward()
        optimizer.step()
    ours, plain = copy.deepcopy(module)
    assert isinstance(ours, nn.Parameter)
    assert (ours.names, ours.tolist()) == (("f",), plain.tolist())
    assert plain.max() < 0.8


def test_autocast_and_inference_mode():
    x, layer = named(torch.ones(2, 3), "n", "f"), nn.Linear(3, 3)
    with torch.autocast("cpu"):
        assert (layer(x).dtype, layer(x).names) == (torch.bfloat16, ("n", None))
    with torch.inference_mode():
        result = layer(named(torch.ones(2, 3), "n", "f") + x).T
    assert (result.names, result.is_inference()) == ((None, "n"), True)


def test_function_transforms():
    x = named(torch.randn(2, 3), "n", "f")
    mapped = torch.vmap(lambda row: named(row, "f").softmax("f"))(x)
    torch.testing.assert_close(unnamed(mapped), unnamed(x).softmax(1))
    grad = torch.func.grad(lambda weight: (x * weight).sum("f").sum())(torch.ones(3))
    torch.testing.assert_close(unnamed(grad), unnamed(x).sum(0))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_compile(backend):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(3, 3, 1)

        def forward(self, x):
            y = functional.relu(self.conv(x)).refine_names(..., "c", "t") + x
            y += x
            y[0] = y.size(0)
            y = y.unflatten("t", [("half", 2), ("t", 2)]).sum("half")
            y = torch.cat([y, y * 2], y.axis("t"))[:, 1:].softmax("c")
            return y.align_to("t", ...).cumsum("t").mean("c") / x.size("t")

    torch.compiler.reset()
    model = Model()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for batch_dim in ("n", "m"):  # A graph for other names must not be reused.
        x = named(torch.randn(2, 3, 4), batch_dim, "c", "t")
        result, expected = compiled(x), model(x)
        assert result.names == expected.names == ("t", batch_dim)
        grads = [
            torch.autograd.grad(y.square().sum(), model.conv.weight) for y in (result, expected)
        ]
        torch.testing.assert_close(unnamed([result, grads[0]]), unnamed([expected, grads[1]]))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_numpy_leaves_names_behind(backend):
    def doubled(tensor):
        array = (tensor * 2).numpy()
        return array, torch.from_numpy(array)

    torch.compiler.reset()
    x = named(torch.tensor([1.5, 2.0]), "x")
    array, tensor = torch.compile(doubled, fullgraph=True, backend=backend)(x)
    assert array.tolist() == tensor.tolist() == [3.0, 4.0]
    assert type(tensor) is torch.Tensor


def test_compile_keeps_a_subclass():
    torch.compiler.reset()
    x = torch.ones(2, 3).as_subclass(Volume).rename("a", "b")
    result = torch.compile(lambda t: (t + 1).sum("b"), fullgraph=True, backend="aot_eager")(x)
    assert (type(result), result.names, result.tolist()) == (Volume, ("a",), [6, 6])
