"""Tells type checkers which methods take names. At run time, `methods` makes them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .base import HasNames

if TYPE_CHECKING:
    _method: Callable[..., Any] = getattr

    class TakesNames(HasNames):
        all = amax = amin = aminmax = any = argmax = argmin = argsort = chunk = _method
        count_nonzero = cross = cummax = cummin = cumprod = cumsum = diff = _method
        flip = gather = index_add = index_copy = index_fill = index_reduce = _method
        index_select = kthvalue = log_softmax = logcumsumexp = logsumexp = max = mean = _method
        median = min = mode = moveaxis = movedim = nanmean = nanmedian = nanquantile = _method
        nansum = narrow = norm = permute = prod = quantile = renorm = repeat_interleave = _method
        roll = rot90 = scatter = scatter_add = scatter_reduce = select = softmax = sort = _method
        split = squeeze = std = sum = swapaxes = swapdims = take_along_dim = tensor_split = _method
        topk = transpose = unbind = unfold = unique = unsqueeze = var = _method
else:
    TakesNames = HasNames
