"""Wrote the file beside it with release 0.1.0. Every release must load it as it is."""

import pickle
from pathlib import Path

import torch

from namedloader import Check, Concat, NamedCollate, NamedDataLoader, Pad, named_collate


def contents():
    pad = Pad("time", value={"labels": -100}, multiple_of=2, mask="mask")
    concat, check = Concat("box", index="owner"), Check(dtype=torch.int64, low=0, high=9)
    names = {"labels": ("time",), "boxes": ("box",)}
    return {
        "pad": pad,
        "concat": concat,
        "check": check,
        "function": named_collate,
        "plain": NamedCollate(),
        "full": NamedCollate(
            batch_dim="n", names=names, pad=pad, concat=concat, check={"labels": check}
        ),
        "unbatched": NamedDataLoader([], None, names=("x",)).collate_fn,
    }


if __name__ == "__main__":
    with open(Path(__file__).with_name("options_0_1.pickle"), "xb") as file:
        pickle.dump(contents(), file, 4)
