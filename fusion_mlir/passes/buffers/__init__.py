"""Buffer assignment: which memory holds each value, and which updates happen in place."""
