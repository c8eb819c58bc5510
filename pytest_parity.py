"""The `parity` fixture and `--parity-update`.

pytest loads this in every project, some with a parity.py of their own. So it lies outside the package, and imports that
only when it is used.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import parity as api
    from parity.api import CommandLine, StrPath


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("parity").addoption("--parity-update", action="store_true", help="rewrite Parity's baselines")


class Parity:
    """Takes the keyword options of `parity.diff` and `parity.check`. Run folders go to pytest's temporary folder."""

    def __init__(self, update: bool, new_folder: Callable[[], Path]) -> None:
        self._update, self._new_folder = update, new_folder

    def assert_same(self, a: "CommandLine", b: "CommandLine | None" = None, **options: Any) -> "api.Result":
        """Fail unless the two commands train alike, or the one as it does at the commit `rev`."""
        __tracebackhide__ = True
        return self._require(lambda api: api.diff(a, b, **{"out": self._new_folder(), **options}))

    def assert_equivalent(self, a: "CommandLine", b: "CommandLine | None" = None, **options: Any) -> "api.Result":
        """Fail unless they are the same training, on whatever ranks, kernels and precision."""
        __tracebackhide__ = True
        return self.assert_same(a, b, **{**options, "equivalent": True})

    def assert_resumes(self, whole: "CommandLine", resumed: "CommandLine", **options: Any) -> "api.Result":
        """Fail unless the second command goes on from a checkpoint of the first as the first itself did."""
        __tracebackhide__ = True
        return self.assert_same(whole, resumed, **{**options, "resumed": True})

    def assert_baseline(self, target: "CommandLine", baseline: "StrPath", **options: Any) -> "api.Result":
        """Fail unless the command or workload trains as its baseline did."""
        __tracebackhide__ = True
        options = {"out": self._new_folder(), "update": self._update, **options}
        return self._require(lambda api: api.check(target, baseline, **options))

    def _require(self, run: Callable[[Any], "api.Result"]) -> "api.Result":
        __tracebackhide__ = True
        import parity as api

        if not hasattr(api, "compare_traces"):
            pytest.fail(f"{api.__file__} hides the package parity. Rename it to use this fixture.", pytrace=False)
        try:
            return api.require(run(api))
        except (AssertionError, api.UsageError) as error:
            message = str(error)
        pytest.fail(message, pytrace=False)


@pytest.fixture
def parity(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Parity:
    """Assert that two training commands agree, or that one matches its baseline."""
    return Parity(request.config.getoption("--parity-update"), lambda: tmp_path_factory.mktemp("parity"))
