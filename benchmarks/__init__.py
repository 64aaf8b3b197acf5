"""Times fusion-mlir beside its peers. Run `python -m benchmarks --help`."""

import warnings

import fusion_mlir as fm

# A function that ran as plain Python would have NumPy's time reported as ours.
warnings.simplefilter("error", fm.NotCompiledWarning)
