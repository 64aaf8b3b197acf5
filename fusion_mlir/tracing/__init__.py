"""Runs a Python function on stand-ins, and notes everything that its result depended on.

`trace` turns each value that the function can reach into a stand-in: `arrays` makes tensors,
`proxies` and `containers` watch objects, and `scopes` watches globals and cells. `library` decides
what a call to code that is not traced means. `replay` turns the finished trace into a warm call.
"""
