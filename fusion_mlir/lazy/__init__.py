"""The names by which the pickles of 0.1.0 refer to Tensors, jitted functions and gradients."""
