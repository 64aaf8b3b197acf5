"""A case of the sweep, and the random choices from which one is made."""

import dataclasses
import math
import random
from collections.abc import Callable

# Of the largest expected magnitude.
_TOLERANCES = {"float64": 1e-11, "float32": 1e-4, "float16": 2e-2, "bfloat16": 8e-2}


@dataclasses.dataclass(frozen=True)
class Array:
    """Normal values times `scale`; or, if `high` is given, whole numbers from 0 to below it."""

    shape: tuple[int, ...]
    dtype: str
    scale: float = 1
    high: int | None = None


@dataclasses.dataclass(frozen=True)
class Case:
    """`formula(np, *arrays)` serves us, NumPy and JAX, and PyTorch too unless `torch` is given.

    A model has `network(layers)` instead, which gives a function of the arrays.
    """

    arrays: list[Array]
    formula: Callable | None = None
    torch: Callable | None = None
    numba: Callable | None = None  # The same work as explicit loops.
    network: Callable | None = None
    is_symbolic: bool = False  # Whether we compile for any length of the first array's first axis.
    is_exact: bool = False
    family: str = ""
    work: str = ""

    @property
    def tolerance(self):
        return 0 if self.is_exact else _TOLERANCES.get(self.arrays[0].dtype, 0)

    @property
    def name(self):
        shapes = dict.fromkeys("x".join(map(str, array.shape)) for array in self.arrays[:2])
        return ", ".join(
            [self.work, *shapes, self.arrays[0].dtype, *["symbolic"] * self.is_symbolic]
        )


class Draw(random.Random):
    """Sizes and dtypes that suit a device. A GPU gets more work, and 16-bit floats."""

    def __init__(self, seed, device):
        super().__init__(seed)
        self.is_gpu = device != "cpu"

    def size(self, low, high):
        """Uniform in its logarithm. Half of all sizes are round, as people choose them."""
        size = round(math.exp(self.uniform(math.log(low), math.log(high))))
        unit = 1 << max(size.bit_length() - 3, 0)
        return max(size // unit * unit, math.ceil(low)) if self.random() < 0.5 else size

    def elements(self):
        """How many a memory-bound case has. One case in eight is tiny."""
        low, high = (22, 26) if self.is_gpu else (19, 23)
        return self.size(1 << low, 1 << high) >> (8 if self.random() < 1 / 8 else 0)

    def matrix(self, shortest=2, longest=1 << 16):
        """The shape of about `elements` numbers, in rows of any length between those given."""
        elements = self.elements()
        length = self.size(shortest, max(shortest, min(longest, elements // shortest)))
        return max(elements // length, shortest), length

    def products(self, dtype):
        """How many multiplications a compute-bound case has."""
        low, high = (28, 34) if self.is_gpu else (25, 30)
        return self.size(1 << low, 1 << high) * (8 if dtype.endswith("16") else 1)

    def floats(self):
        return self.choice(["float32", "float32", "float64", *["float16"] * self.is_gpu])

    def wide_floats(self):
        """For long sums, which would overflow in 16 bits."""
        return self.choice(["float32", "float32", "float64"])

    def layer_floats(self):
        return self.choice(["float16", "bfloat16", "float32"]) if self.is_gpu else "float32"

    def is_symbolic(self):
        return self.random() < 0.25


def drawn(families, seed, device, draws):
    """`draws` cases of each kind of work. No case depends on which others are chosen."""
    return [
        dataclasses.replace(make(Draw(f"{seed} {work} {number}", device)), family=family, work=work)
        for family, makers in families.items()
        for work, make in makers.items()
        for number in range(draws)
    ]
