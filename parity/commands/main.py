"""The `parity` command. It imports only the verb that is asked for, so that it starts at once."""

import importlib
import sys

from parity.console import say
from parity.errors import NO_WINDOWS

VERBS = {
    "run": "train a workload on Lightning and on Accelerate, and compare the two",
    "diff": "compare any two training commands, or one at two commits",
    "record": "run one command, and keep its trace",
    "compare": "compare two stored traces",
    "check": "compare a run with its committed baseline",
    "upgrade": "compare a run under two sets of package versions",
    "bisect": "find the commit, or the release of a package, that changed the numbers",
    "bench": "time a workload on each backend, or any training commands",
}
_HELP = f"""usage: parity VERB [options]

Did these two training runs do the same thing, and if not, where and why?

{chr(10).join(f"  {verb:9}{summary}" for verb, summary in VERBS.items())}

parity VERB --help lists a verb's options.
Exit status: 0 identical, close or equivalent, 1 diverged, 2 bad usage or input, 3 inconclusive."""


def main(words: list[str] | None = None) -> int:
    words = sys.argv[1:] if words is None else words
    if words[:1] in (["-h"], ["--help"], ["help"]):
        print(_HELP)
        return 0
    if words[:1] == ["--version"]:
        from importlib.metadata import version

        print(f"parity {version('training-parity')}")
        return 0
    if not words or words[0] not in VERBS:
        say(f"error: unknown verb {words[0]!r}. Choose from: {', '.join(VERBS)}." if words else _HELP)
        return 2
    if sys.platform == "win32":
        say(f"error: {NO_WINDOWS}")
        return 2
    from parity.cli import guarded

    return guarded(importlib.import_module(f"parity.commands.{words[0]}").main, words[1:])
