"""Native names are the oracle, apart from the differences that docs/migrating.rst lists."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from namedloader import named, names_of, unnamed
from support import needs_native

pytestmark = needs_native

NAMES = st.lists(st.sampled_from(["a", "b", "c", "d", None]), max_size=3).filter(
    lambda names: all(names.count(name) == 1 for name in names if name)
)
DIMS = st.sampled_from([0, -1, 1, "a", "b", "c"])
# `y` is another tensor, and `d` and `e` are dimensions.
STEPS = """
    x.abs(); -x; x.sigmoid(); x.clone(); x.double().float(); x.detach(); torch.zeros_like(x)
    x + y; y * x; torch.sub(x, y); x.clone().mul_(y); (x > y).float(); x.masked_fill(y > 0, 1)
    x.sum(); x.sum(d); x.mean(d, keepdim=True); x.sum([d, e]); x.logsumexp(d); x.prod(d)
    x.max(d).values; x.median(d).values; x.kthvalue(1, d).values; x.std(d); x.cumsum(d)
    x.softmax(d); x.select(d, 0); x.unbind(d)[1]; x.narrow(0, 0, 2); x.split(2)[0]; x[0]; x[..., 1]
    x[:]; x.transpose(0, -1); x.transpose("a", "b"); x.t(); x.squeeze(d); x.expand(2, *x.shape)
    torch.cat([x, y]); x @ y; torch.mm(x, y); torch.mv(x, y); torch.bmm(x, y)
    x.rename(None); x.rename(a="d"); x.rename("d", ...); x.refine_names(..., "c")
    x.refine_names("a", ...); x.align_to("b", ...); x.align_to("c", "b", "a"); x.align_as(y)
    x.flatten(["a", "b"], "d"); x.unflatten("a", [("d", 1), ("a", -1)])
"""
STEPS = [step.strip() for line in STEPS.strip().splitlines() for step in line.split(";")]


def outcome(step, **values):
    try:
        return eval(step, {"torch": torch, **values})
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        return error


# Steps that native names refuse and ours allow, with the start of torch's complaint.
MORE_LENIENT = {
    "x.clone().mul_(y)": ("Name mismatch",),
    "x.masked_fill(y > 0, 1)": ("masked_fill: attempted to broadcast",),
    "torch.cat([x, y])": ("Error when attempting to broadcast", "Error when attempting to cat"),
    "x.sum([d, e])": ("sum(): argument 'dim'", "expected None or string"),
    **dict.fromkeys(
        ["x @ y", "torch.mm(x, y)", "torch.bmm(x, y)"],
        ("Matrix multiplying Tensor", "matmul: Cannot match"),
    ),
}


def is_a_documented_difference(step, native):
    if isinstance(native, Exception):
        return str(native).startswith(MORE_LENIENT.get(step, ()))
    given_names = [name for name in native.names if name]
    repeats_a_name = len(set(given_names)) < len(given_names)
    return repeats_a_name or (step == "x.squeeze(d)" and not given_names)


@given(
    NAMES, st.lists(st.tuples(st.sampled_from(STEPS), NAMES, DIMS, DIMS), min_size=1, max_size=5)
)
@settings(max_examples=2000)
def test_chains_give_the_same_names_and_conflicts(start, chain):
    def pair(names):
        data = torch.randn([2] * len(names))
        return data.refine_names(*names), named(data, *names)

    theirs, ours = pair(start)
    for step, other, d, e in chain:
        their_y, our_y = pair(other)
        if vars(ours)["_names"] != ours.names and not isinstance(
            outcome(step, x=ours, y=our_y, d=d, e=e), Exception
        ):
            return  # A weak name causes no error.
        expected = outcome(step, x=theirs, y=their_y, d=d, e=e)
        result = outcome(step, x=ours, y=our_y, d=d, e=e)
        if is_a_documented_difference(step, expected):
            return
        assert isinstance(result, Exception) == isinstance(expected, Exception), (expected, result)
        if not isinstance(result, Exception):
            assert names_of(result) == names_of(expected)
            torch.testing.assert_close(unnamed(result), unnamed(expected), equal_nan=True)
            theirs, ours = expected, result
