"""What every binding needs. It imports nothing else of ecore."""

# NumPy and the standard library would import these at their first use. A fork during that import,
# by another thread, would leave the child waiting for ever on the half-imported module.
import encodings.cp437  # noqa: F401

import numpy.random  # noqa: F401
