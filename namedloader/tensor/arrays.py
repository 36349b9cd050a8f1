"""Memory that is not yet a tensor: NumPy and xarray arrays, and bare addresses."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np
import torch

_EVERY_BYTE = ctypes.c_ubyte * sys.maxsize


def is_data_array(value: Any) -> bool:
    # If xarray was never imported, no value can be one of its arrays.
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(value, xarray.DataArray)


def holds_numbers(array: Any) -> bool:
    return array.dtype.kind in "biufc"


def address_space() -> memoryview:
    """This process's memory, indexed by address. Small copies cost far less than with ctypes."""
    return memoryview(_EVERY_BYTE.from_address(0)).cast("B")


def from_array(array: Any) -> torch.Tensor:
    """A tensor over the array's memory, or over a copy if torch cannot describe its layout."""
    try:
        return torch.from_numpy(array)
    except ValueError:  # negative or fractional strides, or a foreign byte order
        return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))
