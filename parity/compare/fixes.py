"""What to change, in the terms of the framework in use."""

import tomllib
from pathlib import Path

_FIXES: dict[str, dict[str, str]] = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())


def fix(topic: str, framework: str = "torch") -> str:
    return _FIXES[topic].get(framework, _FIXES[topic]["torch"])
