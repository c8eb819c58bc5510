"""Bytes to numbered lines."""

import codecs
import re
import unicodedata
from pathlib import Path

from parity.errors import UsageError

MAX_FILE_BYTES = 2 << 30

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_PACKED = {b"PK\x03\x04": "a zip archive or an Excel workbook", b"\x1f\x8b": "compressed with gzip"}
# Windows reads the five bytes that cp1252 leaves undefined as the control codes of the same number.
_CP1252 = {byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(0x80, 0xA0)}


def check_size(path: Path) -> None:
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is {size / 2**30:.1f} GiB. A data file may be up to {MAX_FILE_BYTES >> 30} GiB.")


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or cp1252, with every line ending as a line feed."""
    try:
        check_size(path)
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    for start, kind in _PACKED.items():
        if raw.startswith(start):
            raise UsageError(f"{path} is {kind}. Unpack it, or save it as CSV.")
    text = _decode(raw, path)
    if "\x00" in text:
        raise UsageError(f"{path}, line {text.count(chr(10), 0, text.index(chr(0))) + 1}: this is not a text file.")
    text = re.sub("\r\r\n|\r\n?", "\n", text).replace("\n\ufeff", "\n").strip("\ufeff\x1a")
    if not text.strip():
        raise UsageError(f"{path}, line 1: the file is empty.")
    return text


def _decode(raw: bytes, path: Path) -> str:
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), None)
    head = raw[:4096]
    if encoding is None and head.count(0) > len(head) // 4:
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    if encoding:
        try:
            return raw.decode(encoding)
        except UnicodeDecodeError as error:
            raise UsageError(f"{path} looks like {encoding}, but is damaged at byte {error.start}.") from None
    try:
        return raw.decode("utf-8")
    except UnicodeDecodeError:
        # Line by line, because files that were joined or patched by hand mix the two encodings.
        return "".join(map(_decode_line, raw.splitlines(keepends=True)))


def _decode_line(line: bytes) -> str:
    try:
        return line.decode("utf-8")
    except UnicodeDecodeError:
        return line.removeprefix(codecs.BOM_UTF8).decode("latin-1").translate(_CP1252)


def tidy(text: str) -> str:
    """Text without the differences that nobody can see: outer spaces, no-break spaces and decomposed accents."""
    return text.strip() if text.isascii() else unicodedata.normalize("NFC", text.replace("\xa0", " ")).strip()


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers. Only a line ending ends a line, unlike `str.splitlines`."""
    return [(number, tidy(line)) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
