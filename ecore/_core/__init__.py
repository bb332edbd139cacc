"""What every binding needs. It imports nothing else of ecore."""

# NumPy and the standard library would import these at their first use. A fork during that import,
# by another thread, would leave the child waiting for ever on the half-imported module.
import contextlib
import encodings.cp437  # noqa: F401
import importlib.metadata

import numpy.random  # noqa: F401

with contextlib.suppress(importlib.metadata.PackageNotFoundError):
    importlib.metadata.metadata("numpy")  # This imports the parsers that finding a backend needs.
