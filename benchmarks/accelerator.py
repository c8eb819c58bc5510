"""`make test-gpu`: the device tests on a real accelerator, what recording costs there, and a summary to paste."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from xml.etree import ElementTree

import torch
import tyro

ROOT = Path(__file__).resolve().parent.parent
VOCABULARY, WARM_UP = 32_768, 5


@dataclass(frozen=True)
class Options:
    device: str | None = None
    """The kind of device. Default: the one that torch finds. "sim" rehearses on the tests' emulated one."""
    only: str = "not bisections_of"
    """Which tests to run, as for pytest's -k."""
    layers: int = 12
    """Of the language model that is timed."""
    width: int = 768
    length: int = 512
    updates: int = 30


def train(options: Options) -> None:
    """Prints the median seconds of an update, and the device's peak memory."""
    assert options.device
    device, module, width = options.device, torch.get_device_module(options.device), options.width
    torch.manual_seed(0)
    blocks = (torch.nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(options.layers))
    model = torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, width), *blocks, torch.nn.Linear(width, VOCABULARY))
    optimizer, ends = torch.optim.AdamW(model.to(device).parameters(), 1e-4), []
    for tokens in torch.randint(VOCABULARY, (WARM_UP + options.updates, 8, options.length), device=device):
        with torch.autocast(device, torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # As a script that logs its loss does.
        ends.append(time.perf_counter())
    seconds = median(end - start for start, end in zip(ends[WARM_UP - 1 :], ends[WARM_UP:], strict=False))
    print(json.dumps({"seconds": seconds, "peak": getattr(module, "max_memory_allocated", int)()}))


def recording_cost(device: str, work: Path) -> tuple[bool, str]:
    script = [sys.executable, __file__, *sys.argv[1:], "--device", device]
    environment, trace = os.environ | {"PARITY_TEST_TRAIN": "1"}, work / "timed"
    recording = [sys.executable, "-m", "parity", "record", "--out", str(trace), "--", *script]
    plain, recorded = (
        subprocess.run(each, env=environment, capture_output=True, text=True) for each in (script, recording)
    )
    if failed := next((each for each in (plain, recorded) if each.returncode), None):
        return False, f"failed: {(failed.stdout + failed.stderr)[-1500:]}"
    logs = plain.stdout, trace.with_suffix(".log").read_text()
    alone, watched = (
        json.loads(next(line for line in log.splitlines() if line.startswith('{"seconds'))) for log in logs
    )
    return True, (
        f"{1e3 * alone['seconds']:.1f} ms an update, and {1e3 * watched['seconds']:.1f} ms recorded; "
        f"peak memory {alone['peak'] / 1e6:.0f} MB, and {watched['peak'] / 1e6:.0f} MB recorded"
    )


def run_tests(device: str, only: str, work: Path) -> tuple[bool, list[str]]:
    environment = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", **os.environ, "PARITY_TEST_DEVICE": device, "PARITY_SLOW": "1"}
    report = work / "junit.xml"
    words = [sys.executable, "-m", "pytest", "tests/device", "-k", only, f"--junit-xml={report}"]
    passed = not subprocess.run(words, cwd=ROOT, env=environment).returncode
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    failed = [case for case in cases if case.find("failure") is not None or case.find("error") is not None]
    skipped = sum(case.find("skipped") is not None for case in cases)
    lines = [f"{len(cases) - len(failed) - skipped} passed, {len(failed)} failed, {skipped} skipped"]
    return passed, lines + [f"  - `{case.get('name')}`: {case[0].get('message', '')[:200]!r}" for case in failed]


def main(options: Options) -> int:
    if options.device == "sim":
        sys.path.insert(0, str(ROOT / "tests/scripts/device"))
        __import__("emulated")
    if os.environ.get("PARITY_TEST_TRAIN"):
        train(options)
        return 0
    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if found is None or options.device not in (None, found.type):
        print(f"make test-gpu needs a GPU, and torch {torch.__version__} sees none. Nothing was run.", file=sys.stderr)
        return 1
    module = torch.get_device_module(found)
    name = module.get_device_name(0) if hasattr(module, "get_device_name") else found.type
    with tempfile.TemporaryDirectory() as work:
        passed, (counts, *failures) = run_tests(found.type, options.only, Path(work))
        timed, cost = recording_cost(found.type, Path(work))
    commit = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True).stdout
    lines = [
        f"\n### Parity {commit.strip()} on {module.device_count()} × {name}\n",
        f"- torch {torch.__version__}, Python {platform.python_version()}, {platform.platform()}",
        f"- Tests: {counts}",
        *failures,
        f"- {options.layers} layers of width {options.width}, on 8 × {options.length} tokens in bf16: {cost}",
    ]
    print("\n".join(lines))
    return 0 if passed and timed else 1


if __name__ == "__main__":
    sys.exit(main(tyro.cli(Options)))
