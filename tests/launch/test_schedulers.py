"""Ranks that Slurm or Ray starts. Both run for real, in a network namespace that has only loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
from conftest import cli, command, script, survivors, wait_for

import parity
from parity.packages.environments import build_environment

SCRIPT = script("scheduled.py")
RECORDED = "RECORDED 6 updates on 2 ranks"
SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=a NodeAddr=127.0.0.1 NodeHostname=localhost Port=17001
NodeName=b NodeAddr=127.0.0.1 NodeHostname=localhost Port=17002
PartitionName=all Nodes=a,b Default=YES
"""


@contextmanager
def daemon(*words):
    process = psutil.Popen(list(map(str, words)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        yield process
    finally:
        family = [*process.children(recursive=True), process]
        process.terminate()
        for left in survivors(family):
            left.kill()


def until(condition, patience=120):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(scope="module")
def loopback():
    """The words that run a command in the namespace. Slurm resolves no address unless there is one but 127.0.0.1."""
    if os.geteuid() or not shutil.which("ip") or subprocess.run(["unshare", "-n", "true"]).returncode:
        pytest.skip("needs root, network namespaces and iproute2")
    set_up = "ip link set lo up && ip address add 127.0.0.2 dev lo && exec sleep infinity"
    with daemon("unshare", "-n", "sh", "-c", set_up) as holder:
        until(lambda: holder.name() == "sleep")
        yield ["nsenter", f"--target={holder.pid}", "--net"]


@pytest.fixture(scope="module")
def slurm(loopback, tmp_path_factory):
    """Two nodes, each with a temporary folder of its own."""
    if not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "srun"))):
        pytest.skip("needs Debian's munge, slurmctld, slurmd and slurm-client")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "local").mkdir()
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder, host=socket.gethostname().partition(".")[0]))
    inside = [*loopback, "env", f"SLURM_CONF={folder}/slurm.conf", f"TMPDIR={folder}/local"]
    files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
    with ExitStack() as stack:
        stack.enter_context(daemon(*inside, "munged", "--foreground", "--force", f"--socket={folder}/munge", *files))
        until((folder / "munge").exists)
        stack.enter_context(daemon(*inside, "slurmctld", "-D"))
        for node in "ab":
            start = f'mount -t tmpfs local "$TMPDIR" && exec slurmd -D -N {node}'
            stack.enter_context(daemon(*inside, "unshare", "-m", "sh", "-c", start))
        until(lambda: run(*inside, "sinfo", "--noheader", "--format=%t %D", expect=None).stdout == "idle 2\n")
        yield inside


@pytest.fixture
def ray(loopback, tmp_path, tmp_path_factory):
    packages = build_environment(["ray[train]==2.60.0"], sys.executable).folder
    # With no such file, Ray asks the clouds' metadata services where it is, even with its statistics off.
    (home := tmp_path / "home").mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    settings = "RAY_USAGE_STATS_ENABLED=0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0", "RAY_AUTH_MODE=disabled"
    sockets = Path(tmp_path_factory.getbasetemp().anchor, "tmp", f"ray-{os.getpid()}")  # Their paths must be short.
    yield [*loopback, "env", f"PYTHONPATH={packages}", f"HOME={home}", f"RAY_TMPDIR={sockets}", *settings]
    shutil.rmtree(sockets, ignore_errors=True)


def run(*words, expect=0):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=900)
    assert expect in (None, done.returncode), done.stdout + done.stderr
    return done


def as_tasks(*words, step=0):
    """Two of Parity at once, with the variables that srun gives its tasks. Each of their scripts is by itself."""
    env = os.environ | {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": str(step), "SLURM_STEP_NUM_TASKS": "2"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    tasks = [subprocess.Popen(["parity", *words], env=env | {"SLURM_PROCID": rank}, **pipes) for rank in "01"]
    return [task.communicate()[0] for task in tasks], [task.returncode for task in tasks]


def test_tasks_share_a_folder_only_within_their_step():
    fails = ("--", "sh", "-c", 'touch "$PARITY_OUT/$SLURM_PROCID"; exit $SLURM_PROCID')
    assert as_tasks("record", "--out", "t", *fails)[1][1] == 3
    assert sorted(os.listdir("t.out")) == ["0", "1"]
    assert json.loads(Path("t/trace.json").read_text())["status"] == "failed"
    assert [as_tasks("record", "--out", "t", *fails, step=step)[1] for step in (0, 1)] == [[2, 2], [2, 2]]
    assert [as_tasks("record", "--transparent", *fails)[1] for _ in range(2)] == [[0, 1], [0, 1]]
    assert sorted(path.parent.name for path in Path().glob("runs/*/trace.json")) == ["record-7.0-1", "record-7.0-2"]


@pytest.mark.parametrize("isolation", ["overlay"], indirect=True)
def test_a_process_that_a_server_starts_outside_the_view_does_not_run(isolation):
    Path("client.py").write_text(
        "import json, os\nopen(os.environ['PARITY_OUT'] + '/env', 'w').write(json.dumps(dict(os.environ)))\n"
        "import time\nwhile not os.path.exists(os.environ['PARITY_OUT'] + '/done'): time.sleep(0.05)"
    )
    words = ["parity", "record", "--out", "t", "--max-steps", "1", "--", "python", "client.py"]
    client = subprocess.Popen(words, stdout=subprocess.PIPE, text=True)
    wait_for("t.out/env", client)
    env = json.loads(Path("t.out/env").read_text())
    worker = subprocess.run([sys.executable, "-c", "open('model.pt', 'w')"], env=env, capture_output=True, text=True)
    Path("t.out/done").touch()
    assert (worker.returncode, Path("model.pt").exists()) == (1, False)
    assert "PARITY_ISOLATION=copy" in worker.stderr
    assert ("PARITY_ISOLATION=copy" in client.communicate()[0], client.returncode) == (True, 3)


@pytest.mark.slow
@pytest.mark.sampled
def test_either_way_round_slurm_gives_one_whole_trace(slurm):
    around = run(*slurm, "parity", "record", "--out", "around", "--", "srun", "-N2", "python", *SCRIPT)
    inside = run(*slurm, "srun", "-N2", "parity", "record", "--out", "inside", "--", "python", *SCRIPT)
    assert (around.stdout.count(RECORDED), inside.stdout.count(RECORDED)) == (1, 1)
    result = parity.compare_traces("around", "inside")
    assert (result.verdict, result.ranks, result.coverage.metrics) == ("identical", 2, 1)


@pytest.mark.slow
def test_one_task_that_fails_fails_the_trace(slurm):
    words = "parity", "record", "--out", "t", "--", "python", *SCRIPT, "fails-late"
    assert "Task 1: scheduled.py rank 1 failed: ValueError" in run(*slurm, "srun", "-N2", *words, expect=3).stderr
    assert cli("compare", "t", "t", "--json", expect=3).json["verdict"] == "inconclusive"


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", ["parity record --max-steps 2 -- srun -N2", "srun -N2 parity record --max-steps 2 --"]
)
def test_a_short_run_under_slurm_leaves_the_users_model(slurm, words):
    Path("model.pt").write_text("trained")
    assert "RECORDED 2 updates on 2 ranks" in run(*slurm, *words.split(), "python", *SCRIPT, "saves").stdout
    assert Path("model.pt").read_text() == "trained"
    assert len(list(Path().glob("runs/*.files/model.pt"))) == 1


@pytest.mark.slow
def test_diff_under_slurm_names_the_rank_and_leaves_no_job(slurm):
    a, b = (f"srun -N2 {command('scheduled.py', *changes)}" for changes in ((), ("long", "doubles")))
    finding = json.loads(run(*slurm, "parity", "diff", "--json", a, b, expect=1).stdout)["findings"][0]
    assert (finding["cause"], finding["update"], finding["ranks"]) == ("loss", 4, [1])
    until(lambda: not run(*slurm, "squeue", "--noheader").stdout, patience=30)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_slurms_tasks_end_with_parity(slurm, number):
    launcher = psutil.Popen([*slurm, "parity", "record", "--out", "t", "--", "srun", "-N2", "python", *SCRIPT, "long"])
    wait_for("t/rank-1.jsonl", launcher)
    launcher.send_signal(number)
    launcher.wait()
    until(lambda: not run(*slurm, "squeue", "--noheader").stdout, patience=30)


@pytest.mark.slow
def test_tasks_that_are_not_given_the_recorder_say_how_to_reach_them(slurm):
    words = "srun", "-N2", "--export=OMP_NUM_THREADS,GLOO_SOCKET_IFNAME", sys.executable, *SCRIPT
    assert "A scheduler must pass PYTHONPATH" in run(*slurm, "parity", "record", "--", *words, expect=3).stdout


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.parametrize("how", ["kills", "tasks", "train"])
@pytest.mark.sampled
def test_ranks_that_ray_starts_and_kills(ray, how):
    assert RECORDED in run(*ray, "parity", "record", "--", "python", *SCRIPT, "ray", how).stdout


@pytest.mark.network
@pytest.mark.slow
def test_a_ray_cluster_that_is_already_running(ray):
    head = "start", "--head", "--block", "--num-cpus=2", "--include-dashboard=false", "--node-ip-address=127.0.0.1"
    with daemon(*ray, "python", "-m", "ray.scripts.scripts", *head):
        until(lambda: "127.0.0.1:6379" in run(*ray, "ss", "-Hnt").stdout.replace("]", ""), patience=300)
        record = *ray, "RAY_ADDRESS=127.0.0.1:6379", "parity", "record", "--", "python", *SCRIPT, "ray"
        assert "A scheduler must pass PYTHONPATH" in run(*record, expect=3).stdout
        assert RECORDED in run(*record, "passes-on").stdout
