"""One dataset that needs every collation option, and what its batches must look like."""

import torch
from torch import nn

from namedloader import Check, Concat, Pad, names_of, unnamed

OPTIONS = {
    "batch_dim": "n",
    "names": {"ids": ("time",), "spans": ("span", "end")},
    "pad": Pad("time", mask="mask"),
    "concat": Concat("span", index="owner"),
    "check": {"ids": Check(low=1, high=16)},
}
SENTENCES = [
    {"ids": torch.full((i % 3 + 1,), i + 1), "spans": torch.ones(i % 2, 2), "labels": i % 2}
    for i in range(16)
]


def checked_ids(batch):
    names = {key: names_of(batch[key]) for key in ("ids", "mask", "spans", "owner")}
    assert names == {
        "ids": ("n", "time"),
        "mask": ("n", "time"),
        "spans": ("span", "end"),
        "owner": ("span",),
    }
    assert torch.equal(unnamed(batch["mask"]), unnamed(batch["ids"]) > 0)
    return (batch["ids"].select("time", 0) - 1).tolist()


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.seen = nn.Embedding(17, 2), []

    def forward(self, **batch):
        self.seen += checked_ids(batch)
        logits = self.embedding(batch["ids"]).sum("time")
        return {"loss": nn.functional.cross_entropy(logits, batch["labels"]), "logits": logits}
