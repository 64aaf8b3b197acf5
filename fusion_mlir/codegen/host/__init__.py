"""Host code: the entry points that bind buffers and launch the kernels."""
