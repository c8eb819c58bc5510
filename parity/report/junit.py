"""A result as JUnit XML, for CI."""

import time
from pathlib import Path
from xml.etree import ElementTree

import psutil

from parity.console import printable
from parity.storage import atomically


def write_junit(path: Path, name: str, verdict: str, message: str, text: str) -> None:
    """A divergence is a failure, and an inconclusive run is an error."""
    kind = {"diverged": "failure", "warned": "failure", "inconclusive": "error"}.get(verdict)
    counts = {"tests": "1", "failures": str(int(kind == "failure")), "errors": str(int(kind == "error"))}
    seconds = {"time": f"{max(0.0, time.time() - psutil.Process().create_time()):.2f}"}
    root = ElementTree.Element("testsuites", counts | seconds)
    suite = ElementTree.SubElement(root, "testsuite", {"name": "parity", **counts, **seconds})
    case = ElementTree.SubElement(suite, "testcase", {"classname": "parity", "name": printable(name), **seconds})
    attributes = {"message": printable(message), "type": verdict} if kind else {}
    ElementTree.SubElement(case, kind or "system-out", attributes).text = printable(text)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomically(path) as scratch:
        ElementTree.ElementTree(root).write(scratch, encoding="utf-8", xml_declaration=True)
