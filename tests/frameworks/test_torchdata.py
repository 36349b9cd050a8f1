import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

from namedloader import NamedCollate, named_collate
from sentences import OPTIONS, SENTENCES, checked_ids
from support import CARRIERS, Pictures, assert_pictures


def resumed(make):
    """The first batch from one loader, and the rest from another."""
    loader = make()
    first = next(iter(loader))
    later = make()
    later.load_state_dict(loader.state_dict())
    return [first, *later]


@pytest.mark.parametrize("carrier", CARRIERS)
def test_resuming_in_the_middle_of_an_epoch(carrier, workers):
    options = {"num_workers": workers, "collate_fn": named_collate}
    assert_pictures(resumed(lambda: StatefulDataLoader(Pictures(carrier), 4, **options)), carrier)


def test_resuming_a_shuffled_epoch_with_every_option(workers):
    options = {"num_workers": workers, "collate_fn": NamedCollate(**OPTIONS), "shuffle": True}
    batches = resumed(lambda: StatefulDataLoader(SENTENCES, 4, **options))
    assert sorted(i for batch in batches for i in checked_ids(batch)) == list(range(16))
