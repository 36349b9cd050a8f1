"""Turns a loader's arguments into a frozen Plan, or refuses them."""
