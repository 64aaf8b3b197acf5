"""The sort schedule: chooses among merging, radix passes and selection, by the rows' length.

A symbolic length gets the launches of each way that it may need, and a call skips the others.
"""

from __future__ import annotations

from fusion_mlir.codegen.gpu.merge_sorts import merge_sort_launches
from fusion_mlir.codegen.gpu.radix_sorts import radix_sort_launches
from fusion_mlir.codegen.gpu.selections import selection_launches
from fusion_mlir.codegen.gpu.sort_items import Sort
from fusion_mlir.codegen.host.launches import Launch, only_if
from fusion_mlir.ir import sizes
from fusion_mlir.kernels import nests
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.targets import Target

# With fewer elements, launches take the time, and merging needs fewer of those.
_MIN_RADIX_ELEMENTS = 1 << 19


def sort_launches(kernel: Kernel, target: Target) -> list[Launch]:
    sort = Sort(nests.merge(kernel, kernel.reduction_axes)[0], target)
    ranks, longest = sort.results[0].ranks, 2 * sort.tile
    selects = sizes.is_above(sort.length, longest)
    if ranks is None or selects == 0 or sizes.is_less(sort.length, 4 * ranks.count):
        return _whole_sort(sort)
    selecting, kept = selection_launches(sort, ranks, selects)
    return [
        *only_if(1 - selects, merge_sort_launches(sort, longest) if selects != 1 else []),
        *only_if(selects, [*selecting, *(_whole_sort(Sort(kept, target)) if kept else [])]),
    ]


def _whole_sort(sort: Sort) -> list[Launch]:
    # A radix pass takes a byte of the key, and costs about as much as two merges.
    longest = sort.tile << max(2 * sort.value.dtype.itemsize - 3, 1)
    by_radix = sizes.is_above(sort.length, longest)
    by_radix *= sizes.is_above(sort.rows * sort.length, _MIN_RADIX_ELEMENTS)
    if sort.target.kind != "cuda" or by_radix == 0:
        return merge_sort_launches(sort, sort.max_length)
    merging = [] if by_radix == 1 else merge_sort_launches(sort, max(longest, _MIN_RADIX_ELEMENTS))
    return [
        *only_if(1 - by_radix, merging),
        *only_if(by_radix, radix_sort_launches(sort, by_radix)),
    ]
