"""Loops and branches: which run inside one kernel and which on the host, and the former's code."""
