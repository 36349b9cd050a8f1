"""A packed batch in a real causal model."""

import re

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from namedloader import NamedDataLoader, Pack
from support import ROOT, run_python


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@torch.no_grad()
def test_a_packed_batch_has_the_loss_of_its_samples_taken_singly(split, attention):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 99}
    config = LlamaConfig(
        num_hidden_layers=2,
        initializer_range=0.5,
        use_cache=False,
        attn_implementation=attention,
        **sizes,
    )
    model, random = LlamaForCausalLM(config).eval(), np.random.default_rng(0)
    texts = [random.integers(1, 99, size) for size in (9, 5, 12, 3, 7)]
    samples = [{"input_ids": text, "labels": text} for text in texts]

    def packed_loss(**options):
        pack = Pack("time", 20, split=split, **options)
        (batch,) = NamedDataLoader(samples, 2, names={...: ("time",)}, pack=pack)
        return model(**batch).loss.item()

    parts = [*texts[:2], texts[2][:6], texts[2][6:], *texts[3:]] if split else texts
    singly = [torch.tensor(part)[None] for part in parts]
    losses = [model(input_ids=ids, labels=ids).loss.item() for ids in singly]
    expected = pytest.approx(np.average(losses, weights=[len(p) - 1 for p in parts]), rel=1e-5)
    assert packed_loss(positions="position_ids", first={"labels": -100}) == expected
    assert packed_loss(first={"labels": -100}) != expected
    assert packed_loss(positions="position_ids", value={"labels": -100}) != expected


def test_the_language_model_example_goes_on_from_its_checkpoint(tmp_path):
    command = ROOT / "examples" / "language_model.py", "--folder", tmp_path, "--steps", 2
    output = run_python(*command) + run_python(*command)
    steps, losses = zip(*re.findall(r"step (\d+): loss (\S+)", output), strict=True)
    assert steps == ("1", "2", "3", "4")
    assert len(set(losses)) == 4
    assert "of the packed data" in output
