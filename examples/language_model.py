"""Fine-tune DistilGPT2 for a few steps on Python's own documentation, in batches of like length.

It downloads the model from Hugging Face.
"""

import argparse
import itertools
from pydoc_data.topics import topics
from typing import cast

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from namedloader import Budget, NamedDataLoader, Pad

MODEL = "distilbert/distilgpt2"
LONGEST, TOKENS_IN_A_BATCH = 128, 256


def padding_in(batches):
    masks = [batch["attention_mask"] for batch in batches]
    return 1 - sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    paragraphs = {" ".join(p.split()) for text in topics.values() for p in text.split("\n\n")}
    texts = sorted(text for text in paragraphs if len(text) > 40)
    encoded = [tokenizer(text, truncation=True, max_length=LONGEST) for text in texts]
    samples = [{**each, "labels": each["input_ids"]} for each in encoded]

    names = {...: ("time",)}
    pad = Pad("time", value={"input_ids": tokenizer.eos_token_id, "labels": -100})
    budget = Budget("time", TOKENS_IN_A_BATCH, sizes=[len(each["labels"]) for each in samples])
    loader = NamedDataLoader(
        samples, budget=budget, shuffle=True, seed=0, names=names, pad=pad, device="auto"
    )
    batch_size = round(len(samples) / len(loader))
    fixed = NamedDataLoader(samples, batch_size, shuffle=True, names=names, pad=pad)
    print(f"padding with batch_size={batch_size}: {padding_in(fixed):.1%}")
    print(f"padding with budget=: {padding_in(loader):.1%}")

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    cast(torch.nn.Module, model).to(loader.target_device)  # Transformers mistypes its own to().
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    batches = iter(loader)
    held_out = list(itertools.islice(batches, 4))

    @torch.no_grad()
    def held_out_loss():
        return sum(model.eval()(**batch).loss.item() for batch in held_out) / len(held_out)

    before = held_out_loss()
    model.train()
    for batch in itertools.islice(batches, steps):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    print(f"held-out loss: {before:.2f} before, {held_out_loss():.2f} after")
    print(loader.stats())


if __name__ == "__main__":
    main()
