"""Train DistilGPT2 for a few steps on a packed mixture of Python's documentation and its source.

It downloads the model from Hugging Face. Run it again to go on from its checkpoint.
"""

import argparse
import functools
import gzip
import inspect
import itertools
import json
import string
import textwrap
from pathlib import Path
from pydoc_data.topics import topics
from typing import cast

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from namedloader import Mix, NamedDataLoader, Pack, Records

MODEL = "distilbert/distilgpt2"


def written(folder, name, documents, count=8):
    """Stands in for the files that you already have."""
    for number in range(count):
        if not (path := folder / f"{name}-{number}.jsonl.gz").exists():
            with gzip.open(path, "wt") as file:
                file.writelines(json.dumps({"text": t}) + "\n" for t in documents[number::count])
    return folder / f"{name}-*.jsonl.gz"


def tokenize(tokenizer, record):
    ids = [*tokenizer(record["text"])["input_ids"], tokenizer.eos_token_id]
    return {"input_ids": ids, "labels": ids}


def paragraphs(texts):
    return sorted({part for text in texts for part in text.split("\n\n") if 40 < len(part) < 1000})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--folder", type=Path, default=Path("language_model"))
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    prose = written(options.folder, "prose", paragraphs(topics.values()))
    sources = map(inspect.getsource, (argparse, inspect, string, textwrap))
    code = written(options.folder, "code", paragraphs(sources))

    transform = functools.partial(tokenize, AutoTokenizer.from_pretrained(MODEL))
    records = functools.partial(Records, transform=transform, cache=options.folder)
    corpus = Mix({"prose": (records(prose), 0.7), "code": (records(code), 0.3)})
    pack = Pack("time", 128, positions="position_ids", first={"labels": -100})
    names = {...: ("time",)}
    loader = NamedDataLoader(
        corpus, 2, shuffle=True, seed=0, ranks="auto", names=names, pack=pack, device="auto"
    )

    torch.manual_seed(0)
    # With a cache, the model does not look for the samples' boundaries in position_ids.
    model = AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False)
    cast(torch.nn.Module, model).to(loader.target_device)  # Transformers mistypes its own to().
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoint = options.folder / "checkpoint.pt"
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    for batch in itertools.islice(loader, options.steps):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        print(f"step {loader.state_dict()['batches']}: loss {loss.item():.4f}")
    torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
    print(loader.stats())


if __name__ == "__main__":
    main()
