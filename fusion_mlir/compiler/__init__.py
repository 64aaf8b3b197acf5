"""From a Graph to a compiled program, and the disk cache of those."""
