"""Python imports this at start-up, so every process on the mock runtime computes values."""

import os
import traceback

try:
    from tests.gpu.standin import COMPUTES, kernels, values

    kernels.load_native()
    if COMPUTES:
        values.install()
        kernels.install()
except Exception:
    # Python would otherwise continue without the mock.
    traceback.print_exc()
    os._exit(1)
