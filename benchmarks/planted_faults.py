"""The share of planted faults that `survey` finds, and its findings on clean data.

The detection, speech and weather data are made up. The other clean data is scikit-learn's and
scikit-image's.
"""

import numpy as np
import xarray as xr

from namedloader import survey

from . import measure

_COUNT = 300
SEEDS = range(3)


def detection(rng):
    height, width = rng.integers(24, 48, 2)
    count = int(rng.geometric(0.3)) - (rng.random() < 0.1)
    light, contrast = rng.uniform(0.3, 0.6), rng.uniform(0.05, 0.25)
    mask = rng.integers(rng.integers(1, 9), size=(height, width))
    if rng.random() < 0.07:
        mask[0] = 255  # The ignore index.
    return {
        "image": rng.normal(light, contrast, (3, height, width)).clip(0, 1).astype("f"),
        "mask": mask,
        "boxes": rng.uniform(0, 24, (count, 4)).astype("f"),
        "labels": rng.integers(8, size=count),
        "scene": int(rng.integers(5)),
    }


def speech(rng):
    seconds = rng.lognormal(0, 0.5)
    words = max(int(seconds * rng.uniform(4, 8)), 1)
    return {
        "audio": rng.normal(0, rng.lognormal(-3, 0.5), int(800 * seconds)).astype("f"),
        "text": " ".join(rng.choice(["the", "loader", "keeps", "names"], words)),
        "ids": rng.zipf(1.3, words).clip(0, 999).tolist(),
        "tags": rng.integers(6, size=words).tolist(),
        "speaker": int(rng.zipf(1.7)) % 40,  # A long tail of classes.
        "rate": 16000,
    }


GRID = {"lat": np.linspace(60, -60, 9), "lon": np.arange(0, 360, 30)}


def weather(rng):
    def field(values):
        return xr.DataArray(values.astype("f"), GRID, list(GRID))

    shape, climate = (9, 12), 300 - np.abs(GRID["lat"])[:, None] / 2
    return {
        "temperature": field(climate + rng.normal(0, 4) + rng.normal(0, 3, shape)),
        "pressure": field(rng.normal(101_300, 800, shape)),
        "rain": field(rng.exponential(2, shape) * (rng.random(shape) < rng.beta(0.7, 3))),
        "month": int(rng.integers(12)),
    }


def _with(array, value):
    changed = array.copy()
    np.asarray(changed).flat[-1] = value
    return changed


def _raises(value):
    raise OSError("the file is cut off")


# For each kind of data, the field and the change of each fault. `...` removes the field.
FAULTS = {
    detection: {
        "a file that cannot be read": ("image", _raises),
        "pixels from 0 to 255": ("image", lambda x: x * 255),
        "pixels divided by 255 twice": ("image", lambda x: x / 255),
        "pixels from -1 to 1": ("image", lambda x: (x - x.min()) / np.ptp(x) * 2 - 1),
        "a black image": ("image", np.zeros_like),
        "a grey image": ("image", lambda x: x[:1]),
        "channels last": ("image", lambda x: x.transpose(1, 2, 0)),
        "NaN": ("image", lambda x: _with(x, np.nan)),
        "float64": ("image", lambda x: x.astype(float)),
        "red and blue swapped": ("image", lambda x: x[::-1]),
        "a mask of another size": ("mask", lambda x: x[:-5]),
        "a mask with an unknown class": ("mask", lambda x: _with(x, 21)),
        "no mask": ("mask", ...),
        "one label too many": ("labels", lambda x: np.append(x, 1)),
        "a box label of -1": ("labels", lambda x: _with(x, -1) if len(x) else x[:, None]),
        "a label of -1": ("scene", lambda _: -1),
        "a label beyond the last class": ("scene", lambda _: 5),
        "a label as text": ("scene", str),
    },
    speech: {
        "silence": ("audio", np.zeros_like),
        "an empty clip": ("audio", lambda x: x[:0]),
        "a clip 100 times as long": ("audio", lambda x: np.resize(x, 80_000)),
        "the scale of int16": ("audio", lambda x: x * 32768),
        "a constant offset": ("audio", lambda x: x + 10),
        "stereo": ("audio", lambda x: np.stack([x, x])),
        "an infinity": ("audio", lambda x: _with(x, np.inf)),
        "an empty text": ("text", lambda _: ""),
        "a text of spaces": ("text", lambda _: "   "),
        "a whole book": ("text", lambda _: "word " * 9000),
        "no text": ("text", lambda _: None),
        "one tag too many": ("tags", lambda x: [*x, 0]),
        "a speaker of -1": ("speaker", lambda _: -1),
        "another sampling rate": ("rate", lambda _: 44100),
    },
    weather: {
        "Celsius among Kelvin": ("temperature", lambda x: x - 273.15),
        "a fill value": ("temperature", lambda x: _with(x, -9999)),
        "a field of zeros": ("temperature", lambda x: x * 0),
        "south first": ("temperature", lambda x: x.sortby("lat")),
        "rolled longitudes": ("temperature", lambda x: x.roll(lon=6, roll_coords=True)),
        "other names": ("temperature", lambda x: x.rename(lat="latitude")),
        "a missing row": ("temperature", lambda x: x[1:]),
        "hectopascals": ("pressure", lambda x: x / 100),
        "a missing value": ("pressure", lambda x: _with(x, np.nan)),
        "a thirteenth month": ("month", lambda _: 13),
    },
}


class Planted:
    def __init__(self, samples, faults):
        self.samples, self.faults = samples, faults

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        sample = dict(self.samples[index])
        if index in self.faults:
            key, change = self.faults[index]
            value = sample.pop(key)
            sample |= {} if change is ... else {key: change(value)}
        return sample


def outcome(kind, seed):
    """Plant each fault by itself. Return the faults that were missed, and the false findings."""
    rng = np.random.default_rng(seed)
    samples = [kind(rng) for _ in range(_COUNT)]
    missed, false = [], len(survey(samples).findings)
    for name, fault in FAULTS[kind].items():
        index = int(rng.integers(_COUNT))
        found = {each.index for each in survey(Planted(samples, {index: fault})).findings}
        missed += [name] * (index not in found)
        false += len(found - {index})
    return missed, false


def public_datasets():
    import skimage.data
    from sklearn import datasets

    for name in ("iris", "wine", "breast_cancer", "diabetes", "digits"):
        rows, targets = getattr(datasets, f"load_{name}")(return_X_y=True)
        yield name, list(zip(rows, targets, strict=True))
        yield f"{name} by column", [dict(enumerate(row)) for row in rows.tolist()]
    yield "faces", list(skimage.data.lfw_subset()[:100])
    for name in ("astronaut", "camera", "coins", "brick"):
        image = getattr(skimage.data, name)()
        corners = np.ndindex(image.shape[0] // 64, image.shape[1] // 64)
        yield f"patches of {name}", [image[64 * y :, 64 * x :][:64, :64] for y, x in corners]


def run(options):
    rows, missed = [], set()
    for kind, faults in FAULTS.items():
        outcomes = [outcome(kind, seed) for seed in SEEDS]
        missed.update(*(names for names, _ in outcomes))
        found = ", ".join(str(len(faults) - len(names)) for names, _ in outcomes)
        rows.append([kind.__name__, len(faults), found, sum(false for _, false in outcomes)])
    false = {name: len(survey(samples).findings) for name, samples in public_datasets()}
    rows.append([f"{len(false)} public datasets", 0, "", sum(false.values())])
    header = ["", "planted", "found with each seed (90%)", "false findings (none)"]
    measure.print_table("Planted faults", header, rows)
    print("Missed:", ", ".join(sorted(missed)))
    print("Accused:", ", ".join(name for name, count in false.items() if count) or "nothing")
