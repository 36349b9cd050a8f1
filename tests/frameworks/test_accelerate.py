import torch
from accelerate import Accelerator

import snippets
from namedloader import NamedDataLoader, named
from sentences import OPTIONS, SENTENCES, Bag
from support import ROOT, run_python, torchrun


def train():
    accelerator = Accelerator(cpu=True)
    bag = Bag()
    loader = NamedDataLoader(SENTENCES, 2, num_workers=1, **OPTIONS)
    model, optimizer, loader = accelerator.prepare(bag, torch.optim.SGD(bag.parameters()), loader)
    firsts = []
    for batch in loader:
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        padded = accelerator.pad_across_processes(batch["ids"], batch["ids"].axis("time"))
        gathered = accelerator.gather(padded)
        assert padded.names == gathered.names == ("n", "time")
        firsts += gathered.select("time", 0).tolist()
    assert accelerator.gather(named(torch.ones(1), "n")).shape == (accelerator.num_processes,)
    return firsts


def test_one_process():
    assert train() == list(range(1, 17))


def test_the_snippet_in_the_docs():
    assert run_python(snippets.__file__, ROOT / "docs" / "frameworks.rst") == "0 failures\n"


def test_two_processes():
    assert run_python(*torchrun(), __file__).count(str(list(range(1, 17)))) == 2


if __name__ == "__main__":
    print(train())
    torch.distributed.destroy_process_group()
