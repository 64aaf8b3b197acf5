"""Seeded programs that write into an array, and arrays in every layout."""

import ctypes
import mmap

import numpy as np

import fusion_mlir as fm

LAYOUTS = ("c", "fortran", "strided", "reversed", "unaligned", "swapped")


def in_layout(array, layout):
    """A writable array with the same elements."""
    if layout == "unaligned":
        placed = np.frombuffer(bytearray(array.nbytes + 1), array.dtype, offset=1)
        placed = placed.reshape(array.shape)
    else:
        placed = {
            "c": lambda: np.empty(array.size + 1, array.dtype)[1:].reshape(array.shape),
            "fortran": lambda: np.empty_like(array, order="F"),
            "strided": lambda: np.empty((*array.shape, 3), array.dtype)[..., 1],
            "reversed": lambda: np.empty_like(array)[::-1],
            "swapped": lambda: np.empty(array.shape, array.dtype.newbyteorder()),
        }[layout]()
    placed[...] = array
    return placed


def fenced(shape, dtype, order="C"):
    """Zeros in pages of their own, and a function that forbids writes, or all access, to some."""
    memory = mmap.mmap(-1, int(np.prod(shape)) * np.dtype(dtype).itemsize)
    array = np.frombuffer(memory, dtype).reshape(shape, order=order)

    def protect(part, access):
        assert part.flags.forc and part.ctypes.data % mmap.PAGESIZE == 0
        start, length = ctypes.c_void_p(part.ctypes.data), ctypes.c_size_t(part.nbytes)
        assert ctypes.CDLL(None).mprotect(start, length, access) == 0

    return array, protect


def _slice(rng, size):
    start, stop = sorted(rng.choice(size + 1, 2, replace=False).tolist())
    step = int(rng.choice([1, 1, 2, -1, -2]))
    return (
        slice(start, stop, step)
        if step > 0
        else slice(stop - 1, start - 1 if start else None, step)
    )


def _view(rng, shape, is_contiguous):
    """A function from an array and the index vector to a view, as source text."""
    choices = ["slice", "transpose"] + ["row", "data row"] * (len(shape) > 1)
    choice = rng.choice(choices + ["reshape"] * is_contiguous)
    if choice == "slice":
        key = [_slice(rng, size) if rng.random() < 0.7 else slice(None) for size in shape]
        return "[" + ", ".join(f"{k.start}:{k.stop}:{k.step}" for k in key) + "]"
    if choice == "transpose":
        return f".transpose({rng.permutation(len(shape)).tolist()})"
    if choice == "reshape":
        return f".reshape(-1, {shape[-1]})" if rng.random() < 0.5 else ".reshape(-1)"
    axis = int(rng.integers(len(shape)))
    index = (
        rng.integers(shape[axis]) if choice == "row" else f"i[{rng.integers(4)}] % {shape[axis]}"
    )
    return f"[{':, ' * axis}{index}]"


def statements(seed, shape, *, may_reshape):
    """Lines that update `x` from itself, the indices `i` and the flags `m`, and sum into `total`.

    With `marks` in place of `x`, the second list sets the elements that the first writes.
    """
    rng = np.random.default_rng(seed)
    lines, marking = [], []
    for _ in range(rng.integers(1, 5)):
        path, view = "", np.zeros(shape)
        for _ in range(rng.integers(0, 4)):
            step = _view(rng, view.shape, may_reshape and not path)
            path, view = path + step, eval(f"view{step}", {"view": view, "i": np.arange(4)})
        x, size, last = f"x{path}", view.shape[0], view.shape[-1]
        flags = f"m[:{view.size}].reshape({view.shape})"
        pair = f"i % {size}, i[::-1] % {view.shape[1]}" if view.ndim > 1 else f"i % {size}"
        key, statement = [
            ("...", f"{x}[...] = {rng.integers(9)}"),
            ("...", f"{x}[...] += {rng.integers(1, 9)}"),
            ("...", f"{x}[...] = {x}[::-1] * 2"),
            ("...", f"{x}[...] = {x} - {x}.max(axis=-1, keepdims=True)"),
            (f"{rng.integers(size)}", f"{x}[KEY] = total"),
            (f"i % {size}", f"{x}[KEY] += 1"),
            (f"..., i % {last}", f"{x}[KEY] = i"),
            (pair, f"np.add.at({x}, ({pair},), 2)"),
            (flags, f"{x}[KEY] = 7"),
            (f"m[:{size}]", f"{x}[KEY] *= 3"),
            (f"(i % {size})[m[:4]]", f"{x}[KEY] = 5"),
            (flags, f"np.copyto({x}, 4, where={flags})"),
        ][rng.integers(12)]
        early = rng.random() < 0.3
        lines += [f"old = {x}.copy()"] * early + [statement.replace("KEY", key)]
        lines += ["total = total + old.sum() + x[0].sum()"] * early
        lines += [f"total = total + {x}.sum()"] * (rng.random() < 0.3)
        marking.append(f"{x}[{key}] = True")
    return lines, marking


def function_of(lines):
    """`f(x, i, m)`, which gives `total`."""
    body = "\n    ".join(
        ["total = x.dtype.type(1) + (i[0] * 0).astype(x.dtype)", *lines, "return total"]
    )
    scope = {"np": np}
    exec(f"def f(x, i, m):\n    {body}", scope)
    return scope["f"]


def arguments(seed, shape, dtype):
    rng = np.random.default_rng(seed)
    x = rng.integers(0, 5, shape).astype(dtype)
    return x, rng.integers(0, 1000, 4), rng.random(max(x.size, 4)) < 0.5


def spec_of(x):
    return fm.TensorSpec(x.shape, x.dtype)
