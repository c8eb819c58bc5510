"""Makes a command safe to publish. Where it cannot tell how far a secret goes, it masks more."""

import os
import re
from pathlib import Path

_NAME = (
    r"(?:token|secret|passw(?:or)?d|passphrase|pwd|credentials?|(?:api|access|private)?key|auth(?:orization)?"
    r"|cookie|signature|dsn)"
)
_NAMED = rf"(?:(?<![a-z])|(?<=hf)|(?<=hub)){_NAME}(?![a-z])"
_SECRET_OPTION = re.compile(rf"(?:-[\w.-]*)?{_NAMED}:?|-[\w.-]*{_NAME}|bearer|basic", re.I)
_SECRET_VALUE = re.compile(
    rf"""((?:{_NAMED}[\w.-]*|{_NAME})["'\\]*\s*[=:]\s*|(?:{_NAME}|\bbearer)\s+)\S.*""", re.I | re.S
)
# Long runs of letters and digits, as keys are, in any place.
_RANDOM = re.compile(
    r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{20,}|\b(?:hf_|gh[a-z]_|sk-|xox[a-z]-|glpat-)[\w-]{16,}"
)


def _masked(word: str, secrets: list[str]) -> str:
    for secret in secrets:
        word = word.replace(secret, "***")
    word = re.sub(r"(?<!\S)([A-Z_][A-Z0-9_]*)=\S*", r"\1=***", word)
    word = re.sub(r"://[^/\s]+@", "://***@", word)
    word = re.sub(r"(://[^?\s]*\?)\S+", r"\1***", word)
    return _RANDOM.sub("***", _SECRET_VALUE.sub(r"\1***", word)).replace(f"{Path.home()}/", "~/")


def redacted(words: list[str]) -> list[str]:
    """Without environment values, the values of secret options and settings, URL passwords, keys or home folders."""
    secrets = [value for name, value in os.environ.items() if re.search(_NAMED, name, re.I) and len(value) >= 8]
    secrets = [secret for secret in secrets if not os.path.isdir(secret)]
    pairs = zip(["", *words], words, strict=False)
    return ["***" if _SECRET_OPTION.fullmatch(previous) else _masked(word, secrets) for previous, word in pairs]
