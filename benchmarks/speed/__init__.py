"""Training speed beside the installed peers. Run `python -m benchmarks.speed --help`."""

import os

# JAX would otherwise take three quarters of the GPU's memory as it starts, and the peers share the card.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
