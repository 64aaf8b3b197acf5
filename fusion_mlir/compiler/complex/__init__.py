"""Complex values as pairs of reals, which is all that the dialect and the passes see."""
