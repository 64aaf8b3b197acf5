"""Whether the calling thread's stack has room for a CPU kernel's frame."""

from __future__ import annotations

import ctypes
import sys
import threading

# A kernel may allocate 512 KiB on the stack, besides its spills and its callers' frames.
_ENOUGH_BYTES = 960 << 10


def _stack_bytes() -> int:
    """The size of this thread's stack; 0 if the system does not say."""
    size = ctypes.c_size_t()
    if sys.platform == "win32":
        low = ctypes.c_size_t()
        ctypes.windll.kernel32.GetCurrentThreadStackLimits(ctypes.byref(low), ctypes.byref(size))
        return size.value - low.value
    libc, thread = ctypes.PyDLL(None), ctypes.c_void_p(threading.get_ident())
    if sys.platform == "darwin":
        libc.pthread_get_stacksize_np.restype = ctypes.c_size_t
        return int(libc.pthread_get_stacksize_np(thread))
    attributes = (ctypes.c_uint64 * 16)()  # Larger than any `pthread_attr_t`.
    if libc.pthread_getattr_np(thread, attributes) == 0:
        libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
        libc.pthread_attr_destroy(attributes)
    return size.value


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.has_small_stack = 0 < _stack_bytes() < _ENOUGH_BYTES


this_thread = _ThisThread()
