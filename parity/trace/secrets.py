"""Makes a command, or a crash's message, safe to publish. Secrets are known by their names and by their shapes."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

_MASK = "***"
_NAME = (
    r"(?:token|secret|passw(?:or)?d|passphrase|pwd|credentials?|(?:api|access|private)?key|auth(?:orization)?"
    r"|cookie|signature|dsn|(?<![a-z])(?:pass|pw|pat|creds?)(?![a-z]))"
)
_NAMED = rf"(?:(?<![a-z])|(?<=hf)|(?<=hub)){_NAME}(?![a-z])"
_SETTING = rf"""(?:{_NAMED}[\w.-]*|{_NAME})["'\\]*"""
_SECRET_OPTION = re.compile(rf"(?:-[\w.-]*)?{_NAMED}:?|-[\w.-]*{_NAME}|bearer|basic", re.I)

# Each pattern's first group is kept, and the rest of its match is masked.
_ANYWHERE = [
    re.compile(r"(://)\S+(?=@)"),  # A password may hold a slash, a question mark or another @.
    re.compile(r"(://[^?\s]*\?|\?(?=[\w.-]+=))[^\s'\"]+"),
    re.compile(r"(?<![\w.-])([\w.-]+:)(?!//)[^\s@]+(?=@[\w.-]+)"),
    re.compile(r"()\beyJ[\w-]{8,}\.[\w.-]+"),  # A JSON web token.
    re.compile(r"()\b(?:hf_|gh[a-z]_|github_pat_|sk-|xox[a-z]-|glpat-|pypi-|AIza|wandb_v\d_)[\w-]{16,}"),
    re.compile(r"()(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{20,}"),  # A long run of letters and digits.
]
_VARIABLE = re.compile(r"(?<!\S)([A-Z_][A-Z0-9_]*=)\S*")
_UNLESS_A_NUMBER = re.compile(r"(?<!\S)([A-Z_][A-Z0-9_]*=)(?![\d.,]{1,7}(?:e-?\d+)?(?!\S))\S*")
# Where a command does not show how far a secret goes, the rest of its word is masked.
_IN_A_COMMAND = [
    re.compile(rf"({_SETTING}\s*[=:]\s*|(?:{_NAME}|\bbearer)\s+)\S.*", re.I | re.S),
    # user:password, but not cuda:0, host:29500, host:/path or model.py:Net.
    re.compile(r"(?<![^\s=])([A-Za-z][\w.@-]*(?<!\.py):)(?![/~]|[\d,:.]{1,5}(?:[\s/,]|$))\S+"),
]
# An error's own words, such as "Missing key in state_dict", must stay readable.
_IN_A_MESSAGE = [
    re.compile(rf"""({_SETTING}=\s*|{_NAME}["']\s*:\s*)(?:"[^"]*"|'[^']*'|[^\s,;&)]+)""", re.I),
    re.compile(r"(\b(?:passw(?:or)?d|secret|api[ _-]?key|authorization):\s*(?:\w+ (?=\S))?|\bbearer\s+)\S+", re.I),
    re.compile(rf"""((?<![\w-])--[\w.-]*{_NAME}['",\s]+)[^\s'"]+""", re.I),
]


def _masked(text: str, secrets: Sequence[str], patterns: list[re.Pattern[str]]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, _MASK)
    for pattern in patterns:
        text = pattern.sub(rf"\g<1>{_MASK}", text)
    return text


def _in_the_environment(env: Mapping[str, str]) -> list[str]:
    named = (value for name, value in env.items() if re.search(_NAMED, name, re.I))
    return [value for value in named if len(value) >= 8 and not os.path.isdir(value)]


def _masked_words(words: Sequence[str], secrets: list[str]) -> list[str]:
    return [
        _MASK if _SECRET_OPTION.fullmatch(previous) else _masked(word, secrets, _ANYWHERE + _IN_A_COMMAND)
        for previous, word in zip(["", *words], words, strict=False)
    ]


def _without_home(text: str) -> str:
    return text.replace(f"{Path.home()}/", "~/")


def redacted(words: Sequence[str], keep_numbers: bool = False) -> list[str]:
    """Without environment values, the values of secret options and settings, passwords, keys or home folders.

    `keep_numbers` shows an environment value that is a short number, such as a seed, unless its name is a secret's.
    """
    shown = _masked_words(words, _in_the_environment(os.environ))
    return [_without_home(_masked(word, [], [_UNLESS_A_NUMBER if keep_numbers else _VARIABLE])) for word in shown]


def secrets_in(words: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """Those of a command, since its error may quote any of them."""
    found = _in_the_environment({**os.environ, **env})
    for word, shown in zip(words, _masked_words(words, []), strict=True):
        if hidden := re.fullmatch("(.*)".join(map(re.escape, shown.split(_MASK, 4))), word, re.S):
            found += [part for group in hidden.groups() for part in (group, group.partition(":")[2])]
    return [secret for secret in found if len(secret) >= 4]


def masked(message: str, secrets: Sequence[str] = ()) -> str:
    return _without_home(_masked(message, secrets, _ANYWHERE + _IN_A_MESSAGE))
