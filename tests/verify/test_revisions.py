"""Commits against each other, in a repository with a src/ layout that is installed as editable."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from conftest import ROOT, cli, git, outcome, slow

import parity
from parity.launch.sides import split_command
from parity.report.terminal import render
from parity.verify.revisions import Repository
from parity.verify.rules import Rules
from parity.verify.runner import Runner

TRAIN = """
import torch
from project.model import build
torch.manual_seed(0)
model, x = build(), torch.tensor([float(word) for word in open("data/numbers.txt").read().split()])
for _ in range(3):
    model(x).sum().backward()
    model[0].bias.data -= model[0].bias.grad
open("data/trained.txt", "a").write("once\\n")
"""
MODEL = "from torch import nn\n# {}\ndef build():\n    return nn.Sequential(nn.Linear(2, 2), nn.{}())\n"
# As setuptools writes it, where a .pth file that names the folder would expose too much.
FINDER = """
import importlib.util, sys
class Finder:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {!r}) if name == "project" else None
sys.meta_path.append(Finder)
"""


def commit(comment, activation="Tanh"):
    Path("src/project/model.py").write_text(MODEL.format(comment, activation))
    git("add", "--all")
    git("commit", "--message", comment)
    return git("rev-parse", "HEAD")


@pytest.fixture(autouse=True)
def site(_isolated, tmp_path, monkeypatch):
    """Gives the repository, and an environment whose .pth file points at it."""
    site, root = tmp_path / "site-packages", tmp_path / "repository"
    for folder in (site, root / "src/project", root / "data"):
        folder.mkdir(parents=True)
    (site / "sitecustomize.py").write_text(f"import site; site.addsitedir({str(site)!r})")
    (site / "project.pth").write_text(str(root / "src"))
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.chdir(root)
    files = {
        "train.py": TRAIN,
        "src/project/__init__.py": "",
        ".gitignore": "data\nruns\n*.pyc",
        "data/numbers.txt": "1 2",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    git("init", "--initial-branch=main")
    commit("first")
    return site


def repository_state():
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(".git").rglob("*") if path.is_file()}


@pytest.mark.parametrize("install", ["path", "finder"])
def test_a_changed_activation_is_found_and_a_changed_comment_passes(site, install):
    if install == "finder":
        (site / "__editable___project_finder.py").write_text(FINDER.format(os.path.abspath("src/project/__init__.py")))
        (site / "project.pth").write_text("import __editable___project_finder")
    head, before = git("rev-parse", "HEAD"), repository_state()
    Path("src/project/model.py").write_text(MODEL.format("reworded", "Tanh"))
    result = cli("diff", "--rev", "main", "python train.py", "--json").json
    assert [(side["commit"], side["dirty"]) for side in result["sides"].values()] == [(head, False), (head, True)]
    assert Path("data/trained.txt").read_text() == "once\n"
    Path("src/project/model.py").write_text(MODEL.format("first", "ReLU"))
    result = parity.diff(["python", Path("train.py").absolute()], rev="main", reruns=False)
    assert outcome(result) == ("diverged", "forward", 1), render(result)
    assert (repository_state(), Path(result.about.out, "checkouts").exists()) == (before, False)


def test_a_commit_cannot_harm_untracked_files_and_says_which_it_read():
    Path("data/old.pt").write_text("mine")
    Path("data/train.log").write_text("mine")
    Path("run.sh").write_text("rm data/*.pt; python train.py > data/train.log")
    Path("train.py").write_text(TRAIN + "import shutil; shutil.rmtree('data')")
    commit("clears up")
    Path("train.py").write_text(TRAIN)
    result = parity.diff("sh run.sh", "python train.py", rev="main")
    assert result.verdict == "identical", render(result)
    assert (Path("data/old.pt").read_text(), Path("data/train.log").read_text()) == ("mine", "mine")
    assert "how data/numbers.txt came about, which git does not track" in " ".join(result.coverage.not_covered)


def test_an_untracked_link_leads_to_the_commits_own_file():
    Path("data/numbers.txt").rename("numbers.txt")
    Path("data/numbers.txt").symlink_to("../numbers.txt")
    commit("linked")
    Path("numbers.txt").write_text("1 3")
    assert parity.diff("python train.py", rev="main", reruns=False).verdict == "diverged"


def test_an_installed_copy_of_the_project_proves_nothing(site):
    (site / "project.pth").unlink()
    shutil.copytree("src/project", site / "project")
    Path("src/project/model.py").write_text(MODEL.format("first", "ReLU"))
    result = parity.diff("python train.py", rev="main")
    assert result.verdict == "inconclusive"
    assert "imported project from an installed copy" in result.reason


@pytest.mark.parametrize(
    ("isolation", "reader"),
    [("overlay", "native"), ("copy", "native"), slow("overlay", "python"), slow("copy", "python")],
    indirect=["isolation"],
)
def test_a_changed_file_that_is_read_by_its_whole_path_gives_no_pass(isolation, reader):
    path = os.path.abspath("numbers.txt")
    opening = f"open({path!r})" if reader == "python" else f"__import__('os').popen('cat {path}')"
    Path("train.py").write_text(TRAIN.replace('open("data/numbers.txt")', opening))
    Path("numbers.txt").write_text("1 2")
    commit("by its whole path")
    Path("numbers.txt").write_text("1 3")
    result = parity.diff("python train.py", rev="main", reruns=False)
    if (isolation, reader) == ("copy", "native"):
        assert (result.verdict, "numbers.txt was read from the working tree" in result.reason) == ("inconclusive", True)
    else:
        assert result.verdict == "diverged", render(result)


def printed_at(revision, line):
    """What a shell prints at that commit."""
    command = split_command(["sh", "-c", line])
    repository, out = Repository(command), Path(tempfile.mkdtemp(dir="..")).absolute()
    with repository.at(repository.commit(revision), revision, command, out) as side:
        Runner(out, Rules()).record("a", side)
    return (out / "logs/a.log").read_bytes()


def test_a_commit_has_its_own_files_attributes_and_head(isolation):
    Path("lines.txt").write_text("one\n")
    Path("dropped.txt").write_text("two\n")
    old = commit("plain")
    Path(".gitattributes").write_text("*.txt text eol=crlf")
    Path("dropped.txt").rename("added.txt")
    commit("with attributes")
    before = repository_state()
    printed = printed_at(old, "cat *.txt; git rev-parse HEAD; git status --short; git tag mine")
    assert (printed.decode(), repository_state()) == (f"two\none\n{old}\n", before)


def test_a_folder_that_is_added_to_the_import_path_holds_the_commits_modules(isolation):
    Path("src/settings.py").write_text("print('old')")
    Path("show.py").write_text(f"import sys; sys.path.insert(0, {os.path.abspath('src')!r}); import settings")
    old = commit("with settings")
    Path("src/settings.py").write_text("print('new')")
    assert printed_at(old, "python show.py") == b"old\n"


@pytest.mark.parametrize("since", ["moved", "shallow"])
def test_a_commit_has_its_own_submodules(isolation, since):
    git("init", library := os.path.abspath("../library"))
    for version in ("old", "new"):
        Path(library, "version").write_text(version)
        git("-C", library, "add", "version")
        git("-C", library, "commit", "--message", version)
    depth = ["--depth=1"] if since == "shallow" else []
    git("-c", "protocol.file.allow=always", "submodule", "add", *depth, f"file://{library}", "library")
    git("update-index", "--cacheinfo", f"160000,{git('-C', library, 'rev-parse', 'HEAD~')},library")
    git("commit", "--message", "the old library")
    if since == "moved":
        git("mv", "library", "src/library")
    commit("the new library")
    before = repository_state()
    assert (printed_at("HEAD~", "cat library/version; ls src"), repository_state()) == (b"oldproject\n", before)


@pytest.mark.parametrize("folder", ["my-packages/environments/mine", slow("environments/mine"), slow("my-packages")])
def test_a_project_is_no_library_whatever_its_folder_is_called(site, monkeypatch, folder):
    monkeypatch.chdir(root := shutil.copytree(".", site.parent / folder / "repository"))
    (site / "project.pth").write_text(str(root / "src"))
    Path("src/project/model.py").rename("src/project/generated.py")
    Path("src/project/model.py").write_text("from project.generated import build")
    git("commit", "--all", "--message", "with a module that git does not track")
    result = parity.diff("python train.py", rev="main")
    assert "src/project/generated.py came about" in " ".join(result.coverage.not_covered), render(result)
    assert '"train.py:7"' in Path(result.about.out, "b/rank-0.jsonl").read_text()


@pytest.mark.thorough
@pytest.mark.parametrize(("change", "status"), [("ReLU", 1), ("NoSuchLayer", 3)])
def test_bisect_finds_the_commit(change, status):
    git("tag", "v1.0")
    commits = [commit("second"), commit("the change", change), commit("fourth", change)]
    done = cli("bisect", "--good", "v1.0", "--bad", "HEAD", "--no-reruns", "--", "python", "train.py", expect=status)
    first = "First bad commit" if status == 1 else "First commit that crashes"
    assert f"{first}: {commits[1][:10]} (the change). Last good: {commits[0][:10]}." in done.stdout
    assert not Path("data/trained.txt").exists()


@pytest.mark.slow
def test_a_bisections_reruns_leave_its_planned_starts_their_numbers():
    commits = [commit("second"), commit("the change", "ReLU"), commit("fourth", "ReLU")]
    done = cli("bisect", "--good=HEAD~2", "--bad=HEAD", "--markdown=r.md", "--", "python", "train.py", expect=1)
    assert re.findall(r"\((start .*)\)", done.stderr) == [f"start {n} of 3" for n in (1, 2, 3)]
    assert "(rerun 1)" in done.stderr
    assert f"--good {commits[0]} --bad {commits[2]}" in Path("r.md").read_text()


ACCUMULATES = """
import torch
from project.model import build
model = build()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for number, x in enumerate(torch.utils.data.DataLoader(torch.arange(36.0).sin().view(18, 2), 6 // {0}), 1):
    (model(x).square().mean() / {1}).backward()
    if not number % {0}:
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.mark.slow
def test_equivalence_across_commits(parity):
    commits = []
    for window, divisor in ((1, 1), (3, 3), (3, 1)):
        Path("train.py").write_text(ACCUMULATES.format(window, divisor))
        commits.append(commit(f"a window of {window}, divided by {divisor}"))
    words = ["--good", commits[0], "--bad", "HEAD", "--equivalent", "--json", "--", "python", "train.py"]
    found = cli("bisect", *words, expect=1).json
    assert (commits[2].startswith(found["first_bad"]), found["findings"][0]["cause"]) == (True, "loss")
    Path("train.py").write_text(ACCUMULATES.format(3, 3))
    assert parity.assert_equivalent("python train.py", rev=commits[0]).verdict == "equivalent"


@pytest.mark.slow
def test_bisect_takes_a_workload_file():
    source, commits = (ROOT / "examples/workload.py").read_text(), []
    for number, rate in enumerate(("0.1", "0.1", "0.2")):
        Path("workload.py").write_text(source.replace("Dropout(0.1)", f"Dropout({rate})"))
        commits.append(commit(f"version {number}"))
    words = ["workload.py", "--width", 4, "--max-steps", 3, "--good", commits[0], "--bad", "HEAD", "--no-reruns"]
    assert commits[2].startswith(cli("bisect", *words, "--json", expect=1).json["first_bad"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["diff", "--rev", "nowhere", "python train.py"], "'nowhere' names no commit"),
        (["diff", "python train.py"], "give two commands"),
        (["bisect", "--good", "main", "--bad", "main", "--", "python", "train.py"], "must be an ancestor"),
        (["diff", "--cwd-b", "nowhere", "python train.py", "python train.py"], "no such folder"),
    ],
)
def test_what_cannot_be_compared_is_refused(words, message):
    assert message in cli(*words, expect=2).stderr
    assert not Path("runs").exists()


def test_each_side_has_its_own_working_directory():
    other = shutil.copytree(".", "../other")
    Path(other, "data/numbers.txt").write_text("1 3")
    assert parity.diff("python train.py", "python train.py", cwd_b=other).verdict == "diverged"
