"""The recorder's copy in a cache that several commands share."""

import subprocess
import sys
from pathlib import Path

from conftest import ROOT

ROUNDS = 12
LAY_OUT = """
import os
from parity.launch import staging

while cache := input():
    os.environ["PARITY_CACHE"] = cache
    print(staging.stage_recorder.__wrapped__(), flush=True)
"""


def test_commands_that_start_together_each_get_a_whole_recorder():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with (
        subprocess.Popen([sys.executable, "-c", LAY_OUT], **pipes) as one,
        subprocess.Popen([sys.executable, "-c", LAY_OUT], **pipes) as other,
    ):
        sources = {path.relative_to(ROOT / "parity") for path in ROOT.glob("parity/record/*/**/*.py")}
        for cache in (f"cache-{number}" for number in range(ROUNDS) for _ in ("empty", "used")):
            for process in (one, other):
                print(cache, file=process.stdin)
            first, second = (Path(process.stdout.readline().strip()) for process in (one, other))
            assert first == second and first.is_relative_to(Path(cache).absolute())
            for source in sources:
                copy = first / "_parity" / source
                assert copy.read_bytes() == (ROOT / "parity" / source).read_bytes()
                (copy.parent / "__pycache__").mkdir(exist_ok=True)
        for process in (one, other):
            print(file=process.stdin)
