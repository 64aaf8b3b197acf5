"""Captures Python's loops and branches as operations of the graph.

`source` finds a function's syntax tree, `jumps` turns `break`, `continue` and `return` into flags,
and `rewriting` makes each loop and branch call `statements`. With plain values those do what Python
does. Otherwise `loops` and `branches` record a region: `heap` finds what it changed, and
`unification` the `kinds` that make graph values of that.
"""
