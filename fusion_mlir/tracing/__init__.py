"""Runs a Python function on copies and stand-ins, and notes everything that it read and changed.

`stand_ins` and `provenance` hold the closed list of what a trace models. `containers`, `classes`
and `functions` copy the caller's objects lazily; `arrays` and `numbers` make what the graph takes;
`library`, `converters`, `draws` and `messages` model calls out of the user's code. Anything else is
`opaque`. `control` captures loops and branches. `running` settles the outcome, and `replay` turns a
finished trace into the code of a warm call.
"""
