"""Our own loop structures for CPUs: vectorised, and divided into groups for the cores."""
