"""Trusts no rule. Each dimension has its own prime size, and one of its slices is disturbed. A
result's dimension that has its name must be the one along which the result changes."""

import pytest
import torch
from torch.nn import functional

from namedloader import named, unnamed

SIZES = {"a": 2, "b": 3, "c": 5, "d": 7}
# Each acts on the slices of a dimension that it keeps apart from the others.
CALLS = """
    x.T; x.mT; x.permute(2, 0, 3, 1); x.movedim((0, 1), (3, 0)); x.transpose(0, 2); x.swapaxes(1, 3)
    x.sum(1); x.amax((0, 2)); x.std(2); x.median(3).values; x.logsumexp(0); x.norm(dim=1)
    x.view(6, 5, 7); x.view(2, 3, 35); x.reshape(2, 15, 7); x.reshape(3, 2, 5, 7)
    x.view(2, 3, 7, 5); x.reshape(2, 1, 3, 5, 7); x.permute(3, 1, 2, 0).reshape(7, 15, 2)
    x.view(-1, 7); x.view(1, 2, -1); x.view_as(torch.empty(6, 5, 7)); x.flatten(1, 2)
    x.flatten(0, 1).unflatten(0, (3, 2)); x[0]; x[:, 1, None]; x[..., 0, :]; x[:, [0, 1], :, [1, 0]]
    x.select(2, 1); x.unbind(1)[2]; x[0, 0] @ x[0, 0].T[:, :2].rename(None); x.diagonal(0, 0, 1)
    x.unsqueeze(2); x.expand(11, 2, 3, 5, 7); torch.stack([x, x], 2); torch.einsum("abcd->dbca", x)
    torch.tensordot(x, torch.ones(3, 11), ([1], [0])); F.linear(x, torch.ones(11, 7))
    F.conv2d(x, torch.ones(11, 3, 1, 1)); x.unfold(3, 7, 1).sum(3); torch.view_as_real(x * 1j)
    torch.outer(x[0, 0, 0], x[0, 0, :, 0]); torch.ones(11) / x.sum(3, True); x[0].diag_embed()
    torch.cdist(x[0], torch.ones(3, 11, 7)); torch.atleast_3d(x[0, 0])
"""


@pytest.mark.parametrize(
    "call", [c.strip() for line in CALLS.strip().splitlines() for c in line.split(";")]
)
@pytest.mark.filterwarnings("ignore:The use of `x.T`")
def test_a_name_follows_its_dimension(call):
    def run(data):
        return eval(call, {"x": named(data, *SIZES), "torch": torch, "F": functional})

    data = torch.rand(*SIZES.values(), dtype=torch.float32) + 1
    result = run(data)
    assert any(result.names)
    for name, size in result.sizes.items():
        assert size == SIZES[name]
        disturbed = data.clone()
        disturbed.select(list(SIZES).index(name), size - 1).mul_(3)
        changed = unnamed(run(disturbed) != result).movedim(result.axis(name), 0).reshape(size, -1)
        assert changed.any(1).nonzero().flatten().tolist() == [size - 1]
