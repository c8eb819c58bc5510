"""The recorder's hooks reach a module whenever it is imported."""

import subprocess
import sys
from pathlib import Path

import pytest

WATCH = """
from parity.record.imports import when_imported
for number in (1, 2):
    when_imported("watched", lambda module, number=number: print(number, module.VALUE))
"""


@pytest.mark.parametrize(
    ("main", "first_line"),
    [("import watch, watched", ""), ("import watched, watch", ""), ("import watched", "import watch")],
    ids=["before", "after", "meanwhile"],
)
def test_an_action_sees_the_whole_module_once(main, first_line):
    Path("watch.py").write_text(WATCH)
    Path("watched.py").write_text(f"{first_line}\nVALUE = 7")
    code = f"{main}; print(type(watched.__spec__) is type(__import__('json').__spec__))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1 7\n2 7\nTrue\n"
