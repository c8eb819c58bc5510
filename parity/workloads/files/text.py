"""Bytes to numbered lines."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from parity.errors import UsageError

MAX_FILE_BYTES = 2 << 30

_PACKED = {b"PK\x03\x04": "a zip archive or an Excel workbook", b"\x1f\x8b": "compressed with gzip"}
_FAILED_DOWNLOADS = {
    r"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
    r"/annex/objects/|(\.\./)*\.git/annex/": "a git-annex pointer. Run `git annex get`",
    r"(<!--.*?-->\s*)*<(!doctype|html|head|\?xml)\b": "a web page. Download the file itself",
    r'([45]\d\d\b[\w :.-]*|(entry )?not found\.?|\{\s*"(error|message|detail)"\s*:[^\n]*\})\s*\Z': (
        "a server's error message. Download it again"
    ),
}


def check_size(path: Path) -> None:
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is {size / 2**30:.1f} GiB. A data file may be up to {MAX_FILE_BYTES >> 30} GiB.")


def tidy(text: str) -> str:
    """Text without the differences that nobody can see: outer spaces, no-break spaces and decomposed accents."""
    return text.strip() if text.isascii() else unicodedata.normalize("NFC", text.replace("\xa0", " ")).strip()


@dataclass
class Reading:
    """One reading of a user's files, with what it has had to assume."""

    encoding: str | None = None
    notices: list[str] = field(default_factory=list)

    def notice(self, text: str) -> None:
        self.notices += [] if text in self.notices else [text]

    def _decoded(self, path: Path) -> str:
        from bs4 import UnicodeDammit

        try:
            check_size(path)
            raw = path.read_bytes()
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}.") from None
        for start, kind in _PACKED.items():
            if raw.startswith(start):
                raise UsageError(f"{path} is {kind}. Unpack it, or save it as CSV.")
        try:
            if self.encoding:
                return raw.decode(self.encoding)
        except (LookupError, UnicodeError) as error:
            raise UsageError(f"cannot read {path} with --encoding {self.encoding}: {error}.") from None
        found = UnicodeDammit(raw, user_encodings=["utf-8", "cp1252"])
        if found.markup and found.contains_replacement_characters:
            raise UsageError(f"{path} is neither Unicode nor cp1252. Name its encoding with --encoding.")
        if found.markup and found.original_encoding and not found.original_encoding.startswith("utf"):
            self.notice(f"{path.name} is not UTF-8, and {found.original_encoding} was assumed. See --encoding.")
        return found.unicode_markup or ""

    def text(self, path: Path) -> str:
        """With every line ending as a line feed."""
        text = self._decoded(path)
        if "\x00" in text:
            raise UsageError(
                f"{path}, line {text.count(chr(10), 0, text.index(chr(0))) + 1}: this is damaged, or not text. "
                "If it is UTF-16 "
                "with no byte-order mark, give --encoding utf-16-le or utf-16-be."
            )
        for old in ("\r\r\n", "\r\n", "\r", "\n\ufeff"):
            text = text.replace(old, "\n")
        text = text.strip("\ufeff\x1a")
        if not text or text.isspace():
            raise UsageError(f"{path}, line 1: the file is empty.")
        for pattern, kind in _FAILED_DOWNLOADS.items():
            if re.match(pattern, text[:2000].lstrip(), re.I | re.S):
                raise UsageError(f"{path} holds no data: it is {kind}.")
        return text

    def lines(self, path: Path) -> Iterator[tuple[int, str]]:
        """Those that are not blank, with their numbers."""
        return ((number, tidy(line)) for number, line in enumerate(split_lines(self.text(path)), 1) if line.strip())


def split_lines(text: str, start: int = 0) -> Iterator[str]:
    """Each with its line feed, which alone ends a line, unlike in `str.splitlines`."""
    return (match[0] for match in re.compile(".*\n|.+").finditer(text, start))
