"""Turns `device=` and `pin_memory_device=` into devices that exist."""

from __future__ import annotations

import os

import torch

from ..notices import warn

DeviceOption = str | int | torch.device | None


class DeviceError(RuntimeError, ValueError):
    """A device is misspelled or absent. Torch raises RuntimeError for these."""


def _accelerator() -> str | None:
    current = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return None if current is None else current.type


def has_streams(device: torch.device) -> bool:
    """Whether copies to `device` can come from pinned memory and overlap other work."""
    return device.type not in ("cpu", "meta", "mps") and device.type == _accelerator()


def _parsed(option: str, given: str | int | torch.device) -> torch.device:
    try:
        return torch.device(given)
    except (RuntimeError, TypeError) as error:
        raise DeviceError(
            f"{option}={given!r} is not a device here. Use one such as 'cuda:0' or 'cpu'"
            + (", or 'auto'." if option == "device" else ".")
        ) from error


def _existing(device: torch.device, label: str) -> torch.device:
    if device.index is None:
        index = 0 if device.type == "mps" else torch.accelerator.current_device_index()
        return torch.device(device.type, index)
    count = torch.accelerator.device_count()
    if device.index >= count:
        raise DeviceError(
            f"{label} asks for {device}, but this process sees {count} {device.type} devices. "
            f"Choose an index below {count}."
        )
    return device


def resolved(given: DeviceOption) -> torch.device | None:
    if given is None:
        return None
    if given == "auto":
        return _automatic()
    device = _parsed("device", given)
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    accelerator = _accelerator()
    if device.type == accelerator:
        return _existing(device, f"device={given!r}")
    try:  # Backends such as XLA work without being torch's accelerator.
        return torch.empty(0, device=device).device
    except Exception as error:
        found = (
            f"the accelerator here is {accelerator}" if accelerator else "there is no accelerator"
        )
        raise DeviceError(
            f"device={given!r} is not available: {found}. Pass device='auto' to use what there is."
        ) from error


def _automatic() -> torch.device:
    accelerator, rank = _accelerator(), os.environ.get("LOCAL_RANK", "")
    if accelerator is None:
        return torch.device("cpu")
    # Some launchers show each rank only its own device, and some write -1 for no rank.
    by_rank = rank.isdigit() and torch.accelerator.device_count() > 1
    # A device other than 0 is current only because the program or its framework has chosen it.
    # Torch does not record a choice of device 0, which looks the same as no choice.
    by_rank = by_rank and torch.accelerator.current_device_index() == 0
    device = torch.device(f"{accelerator}:{int(rank)}" if by_rank else accelerator)
    return _existing(device, f"device='auto' with LOCAL_RANK={rank}")


def pinning_target(pin_memory_device: str) -> torch.device | None:
    """The device that is current while batches are pinned. None, with a warning, if none can be."""
    accelerator = _accelerator()
    if accelerator is None or accelerator == "mps":
        reason = "not supported on MPS now" if accelerator else "no accelerator is found"
        # It starts as stock's warning does, so that the same filters silence it.
        text = f"'pin_memory' argument is set as true but {reason}, so batches are not pinned."
        warn(text)
        return None
    device = _parsed("pin_memory_device", pin_memory_device or accelerator)
    label = f"pin_memory_device={pin_memory_device!r}"
    return _existing(device if has_streams(device) else torch.device(accelerator), label)


def current_device() -> torch.device | None:
    """Return this thread's accelerator, or None if the process has not used one.

    Asking torch for the current device would start the accelerator, which a fork then could not
    use.
    """
    accelerator = torch.accelerator.current_accelerator()
    module = None if accelerator is None else torch.get_device_module(accelerator)
    if accelerator is None or not getattr(module, "is_initialized", bool)():
        return None
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def make_current(device: torch.device | None) -> None:
    """The current device belongs to a thread, and a new thread begins with device 0."""
    if device is not None:
        torch.accelerator.set_device_index(device.index)
