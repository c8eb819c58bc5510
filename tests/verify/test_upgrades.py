"""Environments, upgrades and bisection: on a local index of made-up releases, and on real ones."""

import base64
import functools
import http.server
import os
import shutil
import socket
import sys
import threading
import zipfile
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path

import datasets
import pytest
from conftest import cli, script

from parity.errors import UsageError
from parity.packages.environments import build_environment
from parity.packages.indexes import published

TRAIN = """
import torch, knob
torch.manual_seed(0)
net = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(net.parameters(), knob.RATE)
net(torch.ones(1, 2)).sum().backward()
optimizer.step()
"""


def publish(index, name, version, files, requires=(), yanked=False):
    folder, info = index / name, f"{name}-{version}.dist-info"
    folder.mkdir(parents=True, exist_ok=True)
    needs = "".join(f"Requires-Dist: {need}\n" for need in requires)
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    wheel = f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(folder / wheel, "w") as archive:
        for path, content in (files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in files)}).items():
            archive.writestr(path, content)
    with (folder / "index.html").open("a") as page:
        page.write(f'<a href="{wheel}"{" data-yanked" * yanked}>{wheel}</a>\n')


@pytest.fixture
def index(tmp_path, monkeypatch):
    folder = tmp_path / "index"
    releases = {"1.0": 0.1, "1.1": 0.1, "1.2rc1": 0.2, "1.2": 0.2, "1.3": "1/0", "1.4": 0.1, "1.5": 0.2, "1.6": 0.2}
    for version, rate in releases.items():
        needs = ["not-published"] * (version == "1.4")
        publish(folder, "knob", version, {"knob/__init__.py": f"RATE = {rate}"}, needs, yanked=version == "1.2")
    publish(folder, "fussy", "1.0", {"fussy.py": ""}, ["knob==1.0"])
    for name in [name for name in os.environ if name.startswith(("UV_", "PIP_"))]:
        monkeypatch.delenv(name)
    settings = {"PIP_INDEX_URL": folder.as_uri(), "PIP_CONFIG_FILE": os.devnull, "UV_NO_CONFIG": "1"}
    for name, value in (settings | {"PARITY_CACHE": tmp_path / "cache", "UV_CACHE_DIR": tmp_path / "uv"}).items():
        monkeypatch.setenv(name, str(value))
    Path("train.py").write_text(TRAIN)
    return folder


def test_yanked_releases_and_pre_releases_are_left_out(index):
    assert list(map(str, published("knob"))) == ["1.0", "1.1", "1.3", "1.4", "1.5", "1.6"]
    with pytest.raises(UsageError, match="no package named"):
        published("nothing")


@contextmanager
def serving(folder, login=None, missing=404):
    class Index(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if login and self.headers.get("Authorization") != f"Basic {base64.b64encode(login.encode()).decode()}":
                return self.send_error(401)
            return super().send_head() if Path(self.translate_path(self.path)).exists() else self.send_error(missing)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Index, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_an_extra_index_may_lack_a_package_but_not_fail(index, monkeypatch):
    for status in (403, 404):
        with serving(index / "fussy", missing=status) as url:
            monkeypatch.setenv("PIP_EXTRA_INDEX_URL", url)
            assert len(published("knob")) == 6
    with serving(index / "fussy", missing=500) as url, pytest.raises(UsageError, match="answered 500"):
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", url)
        published("knob")


@pytest.mark.parametrize("way", ["url", "uv", "netrc"])
def test_a_login_is_found_and_never_shown(index, monkeypatch, way):
    with serving(index, login="me:p@ss") as url:
        monkeypatch.setenv("UV_DEFAULT_INDEX", url.replace("//", "//me:wrong@"))
        with pytest.raises(UsageError, match="401") as refusal:
            published("knob")
        assert "wrong" not in str(refusal.value)
        Path("logins").write_text("machine 127.0.0.1 login me password p@ss")
        settings = {
            "url": {"UV_DEFAULT_INDEX": url.replace("//", "//me:p%40ss@")},
            "uv": {
                "UV_DEFAULT_INDEX": f"my-own={url}",
                "UV_INDEX_MY_OWN_USERNAME": "me",
                "UV_INDEX_MY_OWN_PASSWORD": "p@ss",
            },
            "netrc": {"UV_DEFAULT_INDEX": url, "NETRC": str(Path("logins").absolute())},
        }
        for name, value in settings[way].items():
            monkeypatch.setenv(name, value)
        assert len(published("knob")) == 6
        assert build_environment(["knob==1.1"], sys.executable).asked == {"knob": "1.1"}


def test_a_flat_index_with_builds(index, monkeypatch):
    for version in ("1.0+cu128", "1.1+cu126", "1.2+cu128"):
        publish(index, "flat", version, {"flat.py": ""})
    (index / "flat/index.html").unlink()
    monkeypatch.delenv("UV_NO_CONFIG")
    monkeypatch.setenv("UV_CONFIG_FILE", str(Path("uv.toml").absolute()))
    Path("uv.toml").write_text(f'[[index]]\nurl = "{index / "flat"}"\nformat = "flat"\ndefault = true')
    assert list(map(str, published("flat", "cu128"))) == ["1.0+cu128", "1.2+cu128"]
    assert list(map(str, published("flat"))) == ["1.0", "1.1", "1.2"]
    assert build_environment(["flat==1.2+cu128"], sys.executable).asked == {"flat": "1.2+cu128"}


@pytest.mark.parametrize("way", ["project", "variable"])
def test_an_override_never_has_a_version_tested_against_itself(index, monkeypatch, way):
    if way == "project":
        monkeypatch.delenv("UV_NO_CONFIG")
        settings = f'override-dependencies = ["knob==1.0"]\nindex-url = "{index.as_uri()}"'
        Path("pyproject.toml").write_text(f"[tool.uv]\n{settings}")
    else:
        Path("overrides.txt").write_text("knob==1.0")
        monkeypatch.setenv("UV_OVERRIDE", str(Path("overrides.txt").absolute()))
    words = ["upgrade", "--old", "knob==1.0", "--new", "knob==1.6", "--json", "--", "python", "train.py"]
    assert "knob==1.6 was asked for, but uv gives knob 1.0" in cli(*words, expect=2).json["error"]


def test_an_environment_is_built_once_and_holds_only_what_changes(index):
    built = build_environment(["fussy==1.0"], sys.executable)
    assert {path.name for path in built.folder.glob("*.dist-info")} == {"fussy-1.0.dist-info", "knob-1.0.dist-info"}
    assert build_environment(["knob"], sys.executable).asked == {"knob": "1.6"}

    interrupted = built.folder.rename(built.folder.with_name(f".{built.folder.name}.1234.partial"))
    (interrupted / "fussy.py").unlink()
    assert (build_environment(["fussy==1.0"], sys.executable).folder / "fussy.py").exists()
    assert not interrupted.exists()
    shutil.rmtree(index)
    assert build_environment(["fussy==1.0"], sys.executable) == built


def test_what_cannot_be_installed_is_explained(index, monkeypatch):
    with pytest.raises(UsageError, match=r"cannot install knob==9.*no version"):
        build_environment(["knob==9"], sys.executable)
    with pytest.raises(UsageError, match=r"cannot install.*fussy.*knob==1\.0"):
        build_environment(["knob==1.1", "fussy==1.0"], sys.executable)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{closed.getsockname()[1]}/simple")
        monkeypatch.setenv("UV_HTTP_RETRIES", "0")
        for ask in (lambda: published("knob"), lambda: build_environment(["knob==1.1"], sys.executable)):
            with pytest.raises(UsageError, match="cannot reach the package index"):
                ask()


@pytest.mark.thorough
def test_bisect_steps_round_broken_releases(index):
    result = cli(
        "bisect", "--package", "knob", "--good", "1.0", "--bad", "1.6", "--json", "--", "python", "train.py", expect=1
    ).json
    assert (result["last_good"], result["first_bad"], result["range"]) == ("1.1", "1.5", ["1.3", "1.4", "1.5"])
    assert [entry["version"] for entry in result["skipped"]] == ["1.3", "1.4"]
    assert result["findings"][0]["cause"] == "learning-rate"


def test_a_package_that_is_not_the_one_imported_proves_nothing(index):
    Path("knob.py").write_text("RATE = 0.1")
    result = cli(
        "upgrade", "--old", "knob==1.0", "--new", "knob==1.6", "--json", "--", "python", "train.py", expect=3
    ).json
    assert "never imported" in result["reason"]


@pytest.mark.slow
def test_a_change_in_preparing_data_is_caught_on_both_backends(index):
    installed = distribution("datasets")
    files = {
        str(path): path.read_binary()
        for path in installed.files
        if path.parts[0] == "datasets" and path.suffix != ".pyc"
    }
    files["datasets/__init__.py"] += (
        b"\n_whole = load_from_disk\n"
        b"load_from_disk = lambda path: _whole(path).map(lambda row: {'sentence1': 'the the'}, keep_in_memory=True)\n"
    )
    rows = {"sentence1": ["the"] * 64, "sentence2": ["the"] * 64, "label": [0, 1] * 32}
    datasets.DatasetDict(dict.fromkeys(["train", "validation"], datasets.Dataset.from_dict(rows))).save_to_disk("saved")
    publish(index, "datasets", f"{installed.version}.post1", files)
    words = [
        "upgrade",
        "--new",
        f"datasets=={installed.version}.post1",
        "mrpc",
        "--preset",
        "offline",
        "--data",
        "saved",
        "--max-steps",
        2,
    ]
    grid = cli(*words, "--json", expect=1).json["grid"]
    assert {cell["name"]: [finding["cause"] for finding in cell["findings"]] for cell in grid} == {
        "lightning: old against new": ["data-content"],
        "accelerate: old against new": ["data-content"],
        "old: lightning against accelerate": [],
        "new: lightning against accelerate": [],
    }


@pytest.mark.network
def test_accelerate_changed_its_shuffling():
    torchrun = [
        "torchrun",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    versions = ["--old", "accelerate==1.5.2", "--new", "accelerate==1.6.0"]
    result = cli("upgrade", *versions, "--json", "--", *torchrun, *script("two_ranks.py", "accelerate"), expect=1).json
    assert (result["findings"][0]["cause"], result["findings"][0]["update"]) == ("data-order", 1)
    assert result["differences"]["versions"]["accelerate"] == ["1.5.2", "1.6.0"]


@pytest.mark.network
@pytest.mark.slow
def test_lightning_stopped_setting_train_mode():
    port = ["--json", "--", "python", *script("ports/port.py", "eval-mode")]
    result = cli("bisect", "--package", "lightning", "--good", "2.1.2", "--bad", "2.5.6", *port, expect=1).json
    assert (result["first_bad"], result["findings"][0]["cause"]) == ("2.2.0", "train-mode")
    assert result["runs"] <= 8
