"""The recorder on scripts of unusual shapes, and how its costs grow: python benchmarks/recorder.py

Run it on an idle machine. Each figure is a median over runs that take turns.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import tyro

from parity.trace.format import decode, encode

SHAPES = str(Path(__file__).with_name("shapes.py"))
PARITY = [sys.executable, "-m", "parity"]


def timed(*words: object) -> tuple[float, str]:
    start = time.perf_counter()
    printed = subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True).stdout
    return time.perf_counter() - start, printed


def measure(shape: str, size: int, rounds: int, work: Path) -> list[dict[str, float]]:
    """Unrecorded, then recorded."""
    script, runs = [sys.executable, SHAPES, shape, size], []
    for number in range(rounds):
        trace = work / f"{shape}-{size}-{number}"
        (plain, printed), (recorded, _) = timed(*script), timed(*PARITY, "record", "--out", trace, "--", *script)
        logged = trace.with_suffix(".log").read_text().splitlines()[-1]
        runs.append([json.loads(printed) | {"whole": plain}, json.loads(logged) | {"whole": recorded}])
    return [{key: median(run[side][key] for run in runs) for key in runs[0][0]} for side in (0, 1)]


def comparing(trace: Path) -> float:
    return timed(*PARITY, "compare", trace, trace)[0]


def with_ranks(trace: Path, count: int) -> Path:
    """The trace as that many ranks would have written it."""
    folder = trace.with_name(f"ranks-{count}")
    folder.mkdir()
    start, *rest = (trace / "rank-0.jsonl").read_bytes().splitlines(keepends=True)
    for rank in range(count):
        first = encode(decode(start) | {"rank": rank, "world": count})
        (folder / f"rank-{rank}.jsonl").write_bytes(b"".join([first, *rest]))
    (folder / "trace.json").write_bytes(
        encode(decode((trace / "trace.json").read_bytes()) | {"ranks": [*range(count)]})
    )
    return folder


def main(rounds: int = 3) -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        for shape, sizes, key in (("tensors", (500, 5000), "step"), ("updates", (2000, 20_000), "whole")):
            for size in sizes:
                plain, recorded = measure(shape, size, rounds, work)
                figures = f"{recorded[key]:.3g} s to {plain[key]:.3g} s, {recorded[key] / plain[key]:.2f}"
                print(f"{size} {shape}: {key} {figures}; compare {comparing(work / f'{shape}-{size}-0'):.2f} s")
        for shape, size in (("sparse", 2_000_000), ("evaluates", 4000)):
            plain, recorded = measure(shape, size, 1, work)
            print(f"{shape} {size}: {recorded['megabytes'] - plain['megabytes']:.0f} MB more", flush=True)
        measure("updates", 100, 1, work)
        for count in (51, 512):
            print(
                f"compare, 100 updates on {count} ranks: {comparing(with_ranks(work / 'updates-100-0', count)):.1f} s"
            )


if __name__ == "__main__":
    tyro.cli(main)
