"""Two stored traces or baselines."""

from pathlib import Path

from parity.compare.closeness import Tolerance
from parity.compare.engine import compare
from parity.console import short
from parity.report.conclusion import conclude
from parity.report.result import Result
from parity.trace.reader import Trace


def compare_stored(path_a: Path, path_b: Path, tolerance: Tolerance) -> Result:
    b = Trace.open(path_b)
    a = Trace.open(path_a, b.manifest.label)
    b = Trace.open(path_b, a.manifest.label)
    same_label = a.manifest.label == b.manifest.label
    result = conclude(compare(a, b, tolerance, labels=(short(path_a), short(path_b)) if same_label else None))
    if result.findings and result.findings[0].distance is not None:
        result.notes.append("Stored traces cannot show whether each run repeats itself. `parity diff` runs them again.")
    return result
