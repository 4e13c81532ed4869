"""Runs a command on the mock CUDA runtime: python -m tests.gpu.standin COMMAND [ARGUMENT ...]"""

import os
import sys

from .build import get_environment, get_missing_requirement

if len(sys.argv) < 2 or get_missing_requirement():
    sys.exit(get_missing_requirement() or __doc__)
os.execvpe(sys.argv[1], sys.argv[1:], get_environment())
