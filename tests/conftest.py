import collections
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import forked
import psutil
import pytest
from hypothesis import settings

from parity.compare import engine, modes
from parity.report.conclusion import conclude
from parity.workloads.options import RecipeOptions

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")
pytest_plugins = ["pytester"]

ROOT = Path(__file__).parent.parent
SCRIPTS, FIXTURES = ROOT / "tests/scripts", ROOT / "tests/fixtures"
_SWITCHES = {"real_data": "PARITY_DATA", "network": "PARITY_NETWORK", "slow": "PARITY_SLOW"}
_SAMPLE = pytest.StashKey()
ON_A_GPU = "PARITY_TEST_DEVICE" in os.environ
emulated_only = pytest.mark.skipif(ON_A_GPU, reason="it needs the emulated device's own switches or counts")


def pytest_configure(config):
    # Before any worker or fork server starts, so that they all inherit it.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")
    if not ON_A_GPU:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The tests have more ranks than a machine may have GPUs.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # As users have it, and each process starts sooner.


def pytest_collection_modifyitems(items):
    """Of a thorough test, `make test` runs the first `after` rows. Of a sampled one, CI runs one slow row."""
    rows, sampled = collections.Counter(), set()
    for item in items if os.environ.get("PARITY_THOROUGH") else ():
        marker = item.get_closest_marker("slow") and item.get_closest_marker("sampled")
        if marker and item.function not in sampled and marker.kwargs.get("row", "") in item.name:
            sampled.add(item.function)
            item.stash[_SAMPLE] = True
    for item in () if os.environ.get("PARITY_THOROUGH") else items:
        if (marker := item.get_closest_marker("thorough")) and not item.get_closest_marker("slow"):
            rows[item.function] += 1
            if rows[item.function] > marker.kwargs.get("after", 0):
                item.add_marker(pytest.mark.skip("set PARITY_THOROUGH to run this"))


def pytest_runtest_setup(item):
    for marker, variable in _SWITCHES.items():
        if marker == "slow" and _SAMPLE in item.stash:
            continue
        if item.get_closest_marker(marker) and not os.environ.get(variable):
            pytest.skip(f"set {variable} to run this")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    shared = tmp_path_factory.getbasetemp()
    os.environ["PARITY_CACHE"] = str((shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared) / "cache")


@pytest.fixture(autouse=True)
def _isolated(request, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    if not request.node.get_closest_marker("network"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("PARITY_CODEX_URL", (tmp_path / "no-codex").as_uri())


@functools.cache
def _has_overlays():
    """Asked of the system's own tools, so that a fault of ours cannot skip its tests."""
    with tempfile.TemporaryDirectory() as folder:
        mount = "mkdir a b c && mount -t overlay -o lowerdir=a,upperdir=b,workdir=c,userxattr overlay a && rmdir c/work"
        words = ["unshare", "-Urm", "sh", "-c", mount]
        return shutil.which("unshare") and not subprocess.run(words, cwd=folder, capture_output=True).returncode


@pytest.fixture(params=["overlay", "copy"])
def isolation(request, monkeypatch):
    """With namespaces, and without."""
    if request.param == "overlay" and not _has_overlays():
        pytest.skip("this system has no overlay mounts")
    monkeypatch.setenv("PARITY_ISOLATION", request.param)
    return request.param


@pytest.fixture
def real_data():
    return Path(os.environ["PARITY_DATA"])


class Outcome(subprocess.CompletedProcess):
    @property
    def json(self):
        return json.loads(self.stdout)


def cli(*words, module="parity", expect=0, python=sys.executable):
    """Run a command line as a user would."""
    done = subprocess.run([python, "-m", module, *map(str, words)], capture_output=True, text=True, timeout=900)
    assert done.returncode == expect, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return Outcome(done.args, done.returncode, done.stdout, done.stderr)


def launch(*words, module="parity"):
    return psutil.Popen(
        [sys.executable, "-m", module, *map(str, words)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def git(*words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *identity, *words], check=True, capture_output=True, text=True).stdout.strip()


def wait_for(pattern, process):
    while not any(path.stat().st_size for path in Path().glob(pattern)):
        assert process.poll() is None, process.communicate()
        time.sleep(0.05)


def slow(*values):
    """A row of parameters that adds breadth to others, and runs with PARITY_SLOW=1."""
    return pytest.param(*values, marks=pytest.mark.slow)


def recipe_options(**values):
    """Recipe options, and a workload's own."""
    return RecipeOptions().with_values(**values)


def script(name, *changes):
    return [str(SCRIPTS / name), *changes]


def command(name, *changes):
    return " ".join(["python", *script(name, *changes)])


def compare(a, b, tolerance=None):
    return conclude(engine.compare(a, b, modes.plain(tolerance)))


def outcome(result):
    first = result.findings[0] if result.findings else None
    return (result.verdict, first.cause, first.update) if first else (result.verdict,)


def survivors(processes, patience=10):
    _, alive = psutil.wait_procs(processes, timeout=patience)
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture(scope="session")
def traces(tmp_path_factory):
    """The trace of a test script with some changes, recorded once."""

    @functools.cache
    def record(name, *changes, ranks=None, **options):
        return forked.record(script(name, *changes), tmp_path_factory.mktemp("trace"), ranks, **options)

    return record
