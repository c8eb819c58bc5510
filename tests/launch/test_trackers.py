"""An isolated start makes no run in a tracker, and can still read from it."""

import http.server
import json
import os
import sqlite3
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from parity.launch.sides import command_side, split_command
from parity.packages.environments import build_environment
from parity.storage import CLAIM
from parity.verify.rules import Rules
from parity.verify.runner import Runner


def start(code, name, **config):
    """The last line that it printed."""
    runner = Runner(Path("out").absolute(), Rules(timeout=200))
    side = command_side(split_command([sys.executable, "-c", code]))
    failure = runner.record(name, side, replace(runner.config, **config)).trace.manifest.failure
    log = Path(f"out/logs/{name}.log").read_text()
    assert not failure, log
    return [line for line in log.splitlines() if line.startswith("=")][-1]


def test_tensorboard_gets_no_run():
    code = (
        "import os; from tensorboard.summary.writer.event_file_writer import EventFileWriter\n"
        "os.makedirs('board', exist_ok=True); EventFileWriter('board').close(); print('=', len(os.listdir('board')))"
    )
    assert [start(code, "real"), start(code, "again", rerun=True)] == ["= 1", "= 1"]


@pytest.fixture
def _trackers(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(build_environment(["mlflow", "wandb"], sys.executable).folder))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


MLFLOW = """
import mlflow, os
mlflow.set_tracking_uri("sqlite:///{0}/board.db")
if not mlflow.get_experiment_by_name("mine"):
    with mlflow.start_run(experiment_id=mlflow.create_experiment("mine", "{0}/artifacts")):
        mlflow.log_text("the first run's", "notes.txt")
number = mlflow.get_experiment_by_name("mine").experiment_id
first = mlflow.search_runs([number], order_by=["start_time"], output_format="list")[0].info.run_id
notes = mlflow.artifacts.load_text(f"runs:/{{first}}/notes.txt")
for place in ({{"experiment_id": number}}, {{"run_id": first}}):
    with mlflow.start_run(**place):
        mlflow.log_metric("loss", 1)
        mlflow.log_text("more", f"{{os.getpid()}}.txt")
mlflow.set_experiment("mine")
mlflow.log_param("rate", 0.1)
print("=", notes)
"""


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.usefixtures("_trackers")
@pytest.mark.sampled
def test_mlflow_gets_no_run_and_knows_its_experiments_and_runs():
    # In the run folder, writes are real, as they would be on a server.
    (server := Path("out/server").absolute()).mkdir(parents=True)
    Path("out", CLAIM).touch()

    def stored():
        database = sqlite3.connect(server / "board.db")
        return list(database.iterdump()), sorted(server.glob("artifacts/**/*"))

    first, before = start(MLFLOW.format(server), "real"), stored()
    assert (start(MLFLOW.format(server), "again", rerun=True), stored()) == (first, before)
    assert first == "= the first run's"


PROJECT = {"id": "4", "internalId": "4", "name": "vision", "entity": {"name": "team"}}
COLLECTION = {"__typename": "ArtifactSequence", "name": "rows", "project": PROJECT}
ARTIFACT = {
    **dict.fromkeys(("description", "metadata", "historyStep", "commitHash", "updatedAt")),
    **{"id": "1", "artifactSequence": COLLECTION, "versionIndex": 3, "artifactType": {"name": "dataset"}, "tags": []},
    **{"ttlDurationSeconds": 0, "ttlIsInherited": False, "state": "COMMITTED", "size": 1, "digest": "abc"},
    **{"fileCount": 1, "createdAt": "2026-01-01T00:00:00"},
}
MEMBER = {"id": "2", "versionIndex": 3, "createdAt": "2026-01-01T00:00:00", "aliases": []}
MEMBER |= {"artifactCollection": COLLECTION, "artifact": ARTIFACT}
ANSWER = {
    "project": {"artifactCollectionMembership": MEMBER, "artifact": ARTIFACT},
    "viewer": {"id": "3", "entity": "team", "username": "me"},
    "serverInfo": {"features": []},
}
WANDB = """
import wandb
run = wandb.init(project="vision", mode="online")
wandb.log({"loss": 1})
print("=", run.use_artifact("rows:latest", type="dataset").digest, wandb.use_artifact("team/vision/rows:v3").digest)
"""


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.usefixtures("_trackers")
def test_wandb_gets_no_run_and_gives_its_artifacts(monkeypatch):
    asked = []

    class Server(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.rfile.read(int(self.headers["Content-Length"])).decode(errors="replace"))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"data": ANSWER}).encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        try:
            assert start(WANDB, "again", rerun=True) == "= abc abc"
        finally:
            server.shutdown()
    assert any('"vision"' in body and "rows" in body for body in asked)
    assert ([body for body in asked if "mutation" in body], os.listdir()) == ([], ["out"])
