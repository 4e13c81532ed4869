"""The `sdekern` command. A subcommand is a module with `run`, and perhaps `add_arguments`."""

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from .._util import SampleError
from ..kernels.backends import BackendError
from . import calibrate, demo, doctor, evaluate, likelihood, sample

COMMANDS = (demo, sample, likelihood, calibrate, evaluate, doctor)
# Errors that a user can fix. Any other exception is a bug, and keeps its traceback.
_USER_ERRORS = (ValueError, OSError, ImportError, SampleError, BackendError)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line `arguments`, by default `sys.argv[1:]`, and return its exit status."""
    parser = argparse.ArgumentParser(prog="sdekern")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        return options.run(options) or 0
    except _USER_ERRORS as error:
        print(f"sdekern: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
