"""Looking inside the compiler: the text of each stage, and a report on the kernels."""
