"""A stub beside this file tells type checkers about the methods that `methods` makes."""

from .base import HasNames

TakesNames = HasNames
