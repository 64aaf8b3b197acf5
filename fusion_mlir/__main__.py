"""`python -m fusion_mlir` is the `fusion-mlir` command."""

import sys

from fusion_mlir.cli.main import main

sys.exit(main())
