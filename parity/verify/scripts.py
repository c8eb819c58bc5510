"""Any two commands, compared."""

from pathlib import Path

from parity.launch.process import Command
from parity.launch.sides import command_side, told_apart
from parity.report.result import Result
from parity.verify.answer import suggest_replay
from parity.verify.duel import reference
from parity.verify.rules import Rules
from parity.verify.runner import Runner


def diff_commands(a: Command, b: Command, out: Path, rules: Rules) -> Result:
    """One after the other: users' scripts may want the same port, files or GPU."""
    first, second = told_apart(command_side(a), command_side(b))
    with reference(Runner(out, rules), "a", first) as recorded:
        return suggest_replay(recorded.against("b", second, same_script=a == b).result())
