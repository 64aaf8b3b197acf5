"""The sort schedule: vectorised quicksort and quickselect, inside a sample sort for long rows."""
