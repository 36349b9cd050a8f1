"""Memory that is not yet a tensor: NumPy and xarray arrays, and bare addresses."""

from __future__ import annotations

import ctypes
import math
import sys
from typing import Any

import numpy as np
import torch

Array = np.ndarray[Any, np.dtype[Any]]

# This process's memory, indexed by address. Small copies cost far less than with ctypes.
ADDRESS_SPACE = memoryview((ctypes.c_ubyte * sys.maxsize).from_address(0)).cast("B")

_SHARED_DTYPES = """
    bool uint8 uint16 uint32 uint64 int8 int16 int32 int64
    float16 float32 float64 complex64 complex128
"""
NUMPY_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): np.dtype(name) for name in _SHARED_DTYPES.split()
}
TORCH_DTYPES = {theirs: ours for ours, theirs in NUMPY_DTYPES.items()}


def _is_from_xarray(value: object, *classes: str) -> bool:
    # If xarray was never imported, no value can be one of its types.
    xarray = sys.modules.get("xarray")
    return any(isinstance(value, getattr(xarray, name, ())) for name in classes)


def is_data_array(value: object) -> bool:
    return _is_from_xarray(value, "DataArray", "Variable")


def is_xarray_dataset(value: object) -> bool:
    return _is_from_xarray(value, "Dataset")


def holds_numbers(array: Any) -> bool:
    return array.dtype.kind in "biufc"


def unmasked(array: Any) -> Any:
    """Return a masked array with NaN for its masked values, and any other array as it is."""
    if not (isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array)):
        return array
    if array.dtype.kind not in "fc":
        raise ValueError(
            f"it is a masked array of {array.dtype}, which has no NaN for the masked values. "
            "Convert it to floats, or choose a value with array.filled(value)."
        )
    return array.filled(np.nan)


def from_array(array: Array) -> torch.Tensor:
    """A tensor over the array's memory, or over a copy if torch cannot describe its layout."""
    try:
        return torch.from_numpy(array)
    except ValueError:  # negative or fractional strides, or a foreign byte order
        return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))


def tensor_over(buffer: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """A contiguous tensor at the start of a buffer, which it keeps alive."""
    if dtype in NUMPY_DTYPES:  # This way takes a third less time.
        return torch.from_numpy(np.ndarray(shape, NUMPY_DTYPES[dtype], buffer))
    return torch.frombuffer(buffer, dtype=dtype, count=math.prod(shape)).resize_(shape)
