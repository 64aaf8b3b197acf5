"""Our own loop structures for CPUs: vectorised, and divided into workgroups for the cores."""
