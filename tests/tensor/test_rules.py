"""Each line is an expression and the names of its result, with `_` for an unnamed dimension.

Sizes match wherever they can, so that a rule which guessed from them would go wrong.
"""

import pytest
import torch
from torch.nn import functional

from namedloader import NamedTensor, named, unnamed
from namedloader.tensor.rules.table import ABSENT
from support import assert_same

CASES = """
    x + 1 -> n c h w
    2 ** x -> n c h w
    plain + x -> n c h w
    x.rename(None) * v -> _ _ _ w
    torch.where(v > 0, m, 0) -> h w
    torch.add(plain, m) -> _ _ h w
    x.clamp(min=v) -> n c h w
    v[:, None] * v[None, :] -> _ _
    x.sum() ->
    x.sum(1, keepdim=True) -> n c h w
    torch.mean(x, (0, -1)) -> c h
    x.max(1).indices -> n h w
    torch.max(x, m) -> n c h w
    x.std(True) ->
    x.std(1) -> n h w
    torch.linalg.norm(x, dim=(2, 3)) -> n c
    x.topk(2, 1).values -> n c h w
    x[0] -> c h w
    x[..., 0] -> n c h
    x[:, None, 1:] -> n _ c h w
    x[[0, 1]] -> n c h w
    x[:, ids] -> n b t h w
    x[:, ids, :, ids] -> b t n h
    x[x > 0] -> _
    m[:, v > 0] -> h w
    x.index_select(1, ids[0]) -> n t h w
    m.gather(1, ids.rename("h", "k")) -> h k
    x.permute(3, 2, 0, 1) -> w h n c
    x.mT -> n c w h
    m.T -> w h
    x.movedim(0, 2) -> c h n w
    x.unsqueeze(1) -> n _ c h w
    x[:1].squeeze() -> c h w
    x.squeeze(0) -> n c h w
    x.flatten(1, 2) -> n _ w
    x.reshape(4, 4, 4, 4) -> n c h w
    x.view(4, -1) -> n _
    x.view(4, 4, 2, 2, -1) -> n c _ _ w
    x.reshape(2, 8, 4, 4) -> _ _ h w
    x.view(1, 4, 4, 16) -> _ n c _
    x.view_as(plain) -> n c h w
    m.reshape_as(plain[0, 0].view(8, 2)) -> _ _
    m.reshape(2, 4, 2) -> _ _ _
    x[:0].reshape(0, 4, 4, 4) -> _ _ _ _
    plain[0, 0] / m.norm(dim=1, keepdim=True) -> h _
    plain[0, 0] / m[:, :1] -> h _
    plain[0, 0] / m[:, -1:] -> h _
    plain[0, 0] / m.narrow(1, 2, 1) -> h _
    plain[0, 0] / v.align_to("new", "w") -> new w
    m.mean(1, keepdim=True) + 1 -> h w
    m.mean(1, keepdim=True) * m.rename(w="s") -> h s
    m.view(4, 4) + m.T -> w h
    m.view(4, 4) + m.T.reshape(4, 4) -> _ _
    torch.cat([m, m.rename(w="f")], 1) -> h _
    torch.hstack([m, m.rename(w="f")]) -> h _
    torch.vstack([m, m.rename(h="f")]) -> _ w
    torch.linalg.matrix_power(x, 3) -> n c h w
    m.matrix_power(-1) -> w h
    x.clone().set_(m.clone()).rename(...) -> h w
    torch.ops.aten.t_(m.clone()) -> _ _
    x.view(torch.int32) -> n c h w
    v.expand(4, 4) -> _ w
    m.repeat(2, 1, 1) -> _ h w
    m.rot90() -> h w
    x.diagonal(0, 1, 2) -> n w _
    x.unfold(2, 2, 1) -> n c h w _
    torch.cat([plain, x]) -> n c h w
    torch.stack([m, m], 1) -> h _ w
    x.unbind(1)[0] -> n h w
    x.chunk(2, 1)[1] -> n c h w
    m @ m.rename("w", "k") -> h k
    x @ v -> n c h
    m @ m.T -> _ _
    torch.outer(ids[0], v) -> t w
    torch.einsum("nchw,w->hn", x, v) -> h n
    torch.einsum("...w,hw", x[:, :, 0], m) -> n c h
    torch.tensordot(x, m, 2) -> n c
    torch.linalg.inv(x) -> n c _ _
    torch.fft.fft2(x, dim=(2, 3)) -> n c h w
    torch.fft.fftshift(x) -> n c h w
    torch.view_as_real(x * 1j) -> n c h w _
    torch.view_as_complex(x[..., :2].contiguous()) -> n c h
    (x * 1j).imag -> n c h w
    x.to(torch.float64) -> n c h w
    x.data -> n c h w
    torch.zeros_like(x) -> n c h w
    x.new_zeros(4, 4, 4, 4) -> _ _ _ _
    F.linear(x, plain[0, 0]) -> n c h _
    F.conv2d(x, plain) -> n _ h w
    F.conv1d(m, plain[0]) -> _ w
    F.max_pool2d(x, 2) -> n c h w
    F.batch_norm(x, None, None, training=True) -> n c h w
    F.layer_norm(x, [4]) -> n c h w
    F.pad(x, (1, 1)) -> n c h w
    F.interpolate(x, scale_factor=2.0) -> n c h w
    F.pixel_shuffle(x, 2) -> n _ h w
    F.embedding(ids, plain[0, 0]) -> b t _
    F.one_hot(ids) -> b t _
    F.scaled_dot_product_attention(x, x.rename(h="s"), x.rename(h="s", w="e")) -> n c h e
    F.cross_entropy(x, x.argmax(1), reduction="none") -> n h w
    F.mse_loss(x, plain) ->
    torch.kron(m, m) -> _ _
    x.rename(None).clone().add_(m) -> _ _ h w
    x.clone().unsqueeze_(0) -> _ n c h w
    m.clone().t_() -> w h
    x.clone().resize_(4, 4, 4, 4) -> _ _ _ _
    torch.mul(m, v, out=m.rename(None).clone()) -> h w
    torch.sum(x, 1, out=v.new_empty(0)) -> n h w
"""


def operands():
    torch.manual_seed(0)
    return {
        "x": named(torch.randn(4, 4, 4, 4), "n", "c", "h", "w"),
        "m": named(torch.randn(4, 4), "h", "w"),
        "v": named(torch.randn(4), "w"),
        "ids": named(torch.randint(4, (4, 4)), "b", "t"),
        "plain": torch.randn(4, 4, 4, 4),
    }


@pytest.mark.parametrize("case", [line.strip() for line in CASES.strip().splitlines()])
def test_names_of_the_result(case):
    expression, _, names = case.rpartition(" ->")
    modules = {"torch": torch, "F": functional}
    for _ in range(2):  # The second call takes a remembered plan.
        result = eval(expression, modules | operands())
        assert type(result) is NamedTensor
        assert [name or "_" for name in result.names] == names.split()
    if "rename" not in expression and "align_to" not in expression:
        assert_same(unnamed(result), eval(expression, modules | unnamed(operands())))


def test_assignment():
    m = operands()["m"]
    target = m.new_zeros(5, 4)
    target[:4] = m
    assert target.names == ("h", "w")
    with pytest.raises(RuntimeError, match="do not broadcast"):
        target[:4] = m.T


def test_plain_tensors_are_never_turned_into_named_ones():
    m, plain = operands()["m"], torch.zeros(4, 4)
    for _ in range(2):
        plain += m
        plain[0] = m[0]
        torch.add(m, 1, out=plain)
        kept = [plain.type_as(m), plain.to(m), plain]
        assert torch.broadcast_tensors(plain, m)[0].names == ("h", "w")
        assert {type(tensor) for tensor in kept} == {torch.Tensor}
        assert not vars(plain)


def test_no_rule_is_for_a_misspelled_operation():
    newer_than_some_supported_torch = {"hash_tensor", "linalg.matrix_sqrth", "linalg.polar"}
    assert set(ABSENT) <= newer_than_some_supported_torch
