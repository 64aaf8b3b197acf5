"""`t[key]` and `t[key] = update`."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusion_mlir.frontends.numpy import indexing, keys
from fusion_mlir.frontends.numpy.selections import Selection
from fusion_mlir.tensor import dispatch, hooks, stream, tensor, views
from fusion_mlir.tensor.isolation import isolated
from fusion_mlir.tensor.traced import TracedScalar


def _is_basic(item: Any) -> bool:
    """Whether NumPy gives a view for this index. A scalar does, even a computed one."""
    if isinstance(item, tensor.Tensor):
        return item._scalar and item.dtype != bool
    if isinstance(item, bool | np.bool_):
        return False
    return item is None or item is ... or isinstance(item, int | slice | np.integer | TracedScalar)


@isolated
def get(source: tensor.Tensor, key: Any) -> Any:
    items = key if isinstance(key, tuple) else (key,)
    with dispatch.DispatchContext("indexing", source._cell.device) as call:
        x = source._value
        parsed = keys.parse(key, x.shape)
        result = indexing.read(x, parsed)
        if isinstance(result, Selection) or not all(map(_is_basic, items)):
            row_major = call.row_major and source._in_row_order and parsed.position == 0
            return call.fresh(result, row_major=row_major)
        scalar = result.ndim == 0 and not any(item is ... for item in items)
        if scalar or source._scalar:
            return call.fresh(result, scalar=scalar)
        links = views.trace(result, x)
        assert links is not None
        return source._view(links)


@isolated
def put(target: tensor.Tensor, key: Any, update: Any) -> None:
    stream.run_if_due(target._cell.device)
    with dispatch.DispatchContext("assignment", target._cell.device), target._storage.lock:
        if not _is_written_back(target, key, update):
            x = target._value
            target._assign(indexing.write(x, keys.parse(key, x.shape), update))


def _is_written_back(target: tensor.Tensor, key: Any, update: Any) -> bool:
    """Whether `update` is `target[key]` itself, as it is at the end of `x[1:] += y`."""
    if type(update) is not tensor.Tensor or update._storage is not target._storage:
        return False
    if not update._writeable or not all(map(_is_basic, key if isinstance(key, tuple) else (key,))):
        return False
    view = get(target, key)
    return bool(view._storage is update._storage and view._chain == update._chain)


hooks.get_item, hooks.set_item = get, put
