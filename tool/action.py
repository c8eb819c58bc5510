"""The main step of action.yml: runs Parity, and hands the verdict and the run folder to the workflow."""

import argparse
import json
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path


def main() -> int:
    try:
        verb, *words = shlex.split(os.environ["PARITY_ACTION_ARGS"].replace("\\\n", ""))
    except ValueError:
        print("error: args takes a verb and its arguments, with every quote closed.", file=sys.stderr)
        return 2
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--out")
    out = parser.parse_known_args(words)[0].out or tempfile.mkdtemp(prefix="parity-", dir=os.environ["RUNNER_TEMP"])
    ours = ["--out", out, "--markdown", os.environ["GITHUB_STEP_SUMMARY"]]

    # The result quotes the script, and the runner would obey a line of it that begins with two colons.
    token = secrets.token_hex()
    print(f"::stop-commands::{token}", flush=True)
    try:
        status = subprocess.call([os.environ["PARITY_ACTION_COMMAND"], verb, *ours, *words], stderr=sys.stdout)
    except OSError as error:
        print(f"error: cannot run the parity command: {error}")
        status = 2
    print(f"::{token}::", flush=True)

    result = Path(out, "result.json")  # After bad usage, one that is there is an earlier run's.
    verdict = json.loads(result.read_text())["verdict"] if status != 2 and result.exists() else ""
    with open(os.environ["GITHUB_OUTPUT"], "a") as file:
        file.write(f"verdict={'inconclusive' if status == 3 else verdict}\nout={Path(out).resolve()}\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
