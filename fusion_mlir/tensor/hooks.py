"""The functions that a Tensor calls but cannot import, because they construct Tensors.

Each is installed by the module that defines it, when that is imported.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

call_ufunc: Callable[..., Any]  # These three are in `dispatch`.
call_function: Callable[..., Any]
call_entry: Callable[..., Any]
get_item: Callable[..., Any]  # These two are in `subscripts`.
set_item: Callable[..., None]
traced_size: Callable[..., Any]  # `tracing.numbers.TracedSize`; only a trace has symbolic sizes.
