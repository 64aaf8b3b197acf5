"""Families of work whose shapes and dtypes are drawn from a seed, timed beside their peers."""
