"""Turns a position of version 2, which release 0.3.0 stored, into one of version 3.

Version 2 took its fingerprint's keys from the error messages of that release.
"""

from __future__ import annotations

import ast
import json
import re
import zlib
from collections.abc import Sequence
from typing import Any

_KEYS = {
    "kind of dataset": "kind",
    "dataset length": "length",
    "batch size": "batch_size",
    "number of replicas": "replicas",
    "number of workers, each of which reads its own stream,": "stream_workers",
    "number of ranks, each of which reads its own stream,": "stream_ranks",
    "budget's window": "sort_window",
    "window": "shuffle_windows",
    "list of sources": "source_names",
}
_OF_SOURCE = re.compile(r"(length|list of files)(?: of (.+))?", re.DOTALL)


def upgraded(entry: Sequence[Any]) -> tuple[dict[str, Any], Sequence[object]]:
    """Return the position that an entry holds, and the user's objects to which it refers."""
    text, checksum, *objects = entry
    if zlib.crc32(text.encode()) != checksum:
        raise ValueError("its checksum is wrong")
    stored = json.loads(text)
    stored["loader"] = upgraded_fingerprint(stored["loader"])
    for source in (stored["order"], *stored["readers"]):
        while source is not None:
            if source["digest"] is not None:
                source["digest"].append(True)  # A stream's digest left most batches out.
            for own in filter(None, (source["state"], source["opening_state"])):
                own.append(None)  # No state was taken while a batcher held samples.
            source["split"], source["drawn"], source = None, None, source["earlier"]
    stored["bad_indices"], stored["has_traded"] = [], False
    if stored["lanes"]:
        stored["lanes"] = _upgraded_lanes(stored["lanes"], stored["loader"])
    return stored, objects


def _upgraded_lanes(old: dict[str, Any], loader: dict[str, Any]) -> list[object]:
    """`sources/lanes_version_2.py` goes on from what is kept here as it was."""
    names, windows = loader["source_names"], loader["shuffle_windows"]
    sources = dict.fromkeys(names, (1, 64, ""))
    kept = {"cuts": old["cuts"], "loader": loader}
    stages: list[object] = [
        [ranks, dict(zip(names, weights, strict=True)), first, steps, []]
        for ranks, weights, first, steps in old["stages"]
    ]
    lanes: list[object] = []
    for lane in old["lanes"]:
        own = {key: lane[key] for key in ("draws", "feeds", "held")}
        lanes.append(
            [lane["lane"], lane["turns"], lane["has_ended"], {}, [], lane["progress"], [], own]
        )
    options = json.dumps([loader["batch_size"], loader["pack"], names, windows, []])
    return [[old["count"], 1, old["seed"], sources, 0, kept], stages, lanes, [], options]


def upgraded_fingerprint(old: dict[str, Any]) -> dict[str, Any]:
    new: dict[str, Any] = {}
    for key, value in old.items():
        if match := _OF_SOURCE.fullmatch(key):
            group = "source_lengths" if match[1] == "length" else "source_files"
            new.setdefault(group, {})[ast.literal_eval(match[2] or "''")] = value
        elif key == "order":
            order, _, division = value.partition(", ")
            new["order"] = "sampler" if order == "a sampler's" else order
            new["is_divided"] = bool(division)
        else:
            new[_KEYS.get(key, key)] = value
    if new.get("kind") == "corpus":
        packing = new["pack"] and new["pack"][::2]
        new |= {"is_in_lanes": True, "is_mix": new["source_names"] != [""], "packing": packing}
    return new
