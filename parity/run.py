"""`python -m parity.run` is `parity run`."""

import sys

from parity.commands.main import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
