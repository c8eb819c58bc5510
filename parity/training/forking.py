"""torchrun, in a process that has imported a backend, so that its forked ranks need not each import it again.

python -m parity.training.forking --import MODULES TORCHRUN-ARGUMENTS THIS-FILE PACKAGE ARGUMENTS
"""

import gc
import importlib
import runpy
import signal
import sys

PATH = __file__


def _launch(modules: str, words: list[str]) -> None:
    gc.disable()  # Imports make a million objects that live for ever.
    from torch.distributed import run

    for name in modules.split(","):
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    run.main(["--start-method=fork", "--run-path", *words])


def _be_a_rank(package: str) -> None:
    """With the signals and the ending of a process of its own."""
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        runpy.run_module(package, run_name="__main__")
    except Exception as error:
        sys.last_value = error
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


if __name__ == "__main__":
    if sys.argv[1] == "--import":
        _launch(sys.argv[2], sys.argv[3:])
    else:
        _be_a_rank(sys.argv.pop(1))
