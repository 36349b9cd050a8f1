import torch

from namedloader import NamedCollate, named
from namedloader.caching import remember


def test_a_full_cache_drops_only_its_oldest_entry():
    cache = {}
    for key in range(70):
        assert remember(cache, key, str(key)) == str(key)
    assert list(cache) == list(range(6, 70))


def test_more_kinds_of_sample_than_the_caches_hold():
    collate = NamedCollate()
    for i in [*range(70), 0]:
        assert collate([named(torch.ones(1), f"d{i}")]).names == ("batch", f"d{i}")
        assert collate([{f"key{i}": i}])[f"key{i}"].tolist() == [i]
