"""The transformations of loops and branches."""
