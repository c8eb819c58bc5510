"""--markdown, and the steps of the GitHub Action."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from conftest import FIXTURES, ROOT
from markdown_it import MarkdownIt

import parity
from parity.commands.common import repeating
from parity.commands.main import main
from parity.compare.evidence import SourceLine
from parity.launch.sides import split_command
from parity.report import markdown
from parity.report.result import Finding
from parity.trace.format import decode, encode

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
TRACE = FIXTURES / "trace-2"
PAGE = ["heading", "fence", "paragraph", "fence", "html_block", "fence", "html_block"]


def blocks(text):
    tokens = MarkdownIt("commonmark").enable("table").parse(text)
    return [token for token in tokens if token.level == 0 and token.nesting >= 0]


def kinds(text):
    return [token.type.removesuffix("_open") for token in blocks(text)]


@pytest.fixture
def other():
    """The trace, with another loss in its first update."""
    shutil.copytree(TRACE, "other")
    rank = Path("other/rank-0.jsonl")
    records = list(map(decode, rank.read_bytes().splitlines()))
    records[1]["micro"][0]["loss"].update(digest="0" * 16, value=9.0)
    rank.write_bytes(b"".join(map(encode, records)))
    return "other"


def test_results_are_appended_with_the_commands_that_repeat_them(other):
    Path("proof.md").write_text("Mine, with no line end")
    assert main(["compare", str(TRACE), str(TRACE), "--markdown", "proof.md", "--out", "first"]) == 0
    assert main(["compare", "--markdown=proof.md", str(TRACE), other, "--json"]) == 1
    text = Path("proof.md").read_text()
    assert kinds(text) == ["paragraph", *PAGE, *PAGE]
    covered, passing, _, finding, failing, whole = (token.content for token in blocks(text) if token.type == "fence")
    assert re.findall("### Parity: ` (\\w+)", text) == ["IDENTICAL", "DIVERGED"]
    assert "Covered: " in covered
    assert re.search(r"loss given to backward +42.0 +9.0", finding)
    assert finding.partition("  Warning")[0] in whole
    assert [main(shlex.split(line)[1:]) for line in (passing, failing)] == [0, 1]
    assert Path("proof.md").read_text() == text


@pytest.mark.parametrize(
    "text",
    [
        "```\n# title\n````\n</details><script>alert(1)</script>\n~~~",
        "` @team #12 :tada: [link](page) ![](image) | a | b |\r```\r\x1b[31m``",
        "`" * 20_000,
        "word " * 20_000,
    ],
    ids=["fences", "spans", "backticks", "long"],
)
def test_users_text_stays_text_and_fits_a_comment(text):
    result = parity.compare_traces(TRACE, TRACE)
    result.verdict, result.coverage, result.crashed, result.notes = "inconclusive", None, [text], [text]
    result.reason, result.sides["a"]["label"] = text, text
    result.findings = [Finding("forward", text, text, values=[[text, text, 1]], lines=[SourceLine(text, text, text)])]
    page = markdown.render(result, repeating(["diff", text, "python"]))
    assert kinds(page) == PAGE
    assert [child.type for child in MarkdownIt().parse(page)[1].children] == ["text", "code_inline"]
    assert len(page) < 65_536
    assert not re.search("[\r\x1b]", page)


def test_what_lies_behind_the_first_difference_leads(other):
    result, behind = (parity.compare_traces(TRACE, other) for _ in range(2))
    result.behind, behind.findings = behind, [Finding("clipping", "The real fault.", update=3)]
    title, shown, *_ = markdown.render(result, "parity").partition("To repeat")[0].split("```")
    assert "clipping" in title
    assert shown.index("The real fault.") < shown.index("Bit for bit")


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (
            "diff --out x 'python a.py --token S --lr 1' 'KEY=S python b.py' --junit=j.xml",
            "diff 'python a.py --token *** --lr 1' 'KEY=*** python b.py'",
        ),
        (f"diff --rev {'1a' * 20} --allow learning-rate:head 'python a.py --out {{out}}'", None),
        ("record --out t -- python a.py --out x --json --pass S", "record -- python a.py --out x --json --pass '***'"),
        (
            "diff 'SEED=3 LR=1e-4 PASSWORD=1234 X=12a python a.py'",
            "diff 'SEED=3 LR=1e-4 PASSWORD=*** X=*** python a.py'",
        ),
        ("run mine.py --hf-token=S --data pg://bob:S@db", "run mine.py --hf-token '***' --data 'pg://***@db'"),
    ],
)
def test_the_command_keeps_all_but_secrets_and_places(given, shown):
    assert repeating(shlex.split(given)) == f"parity {shown or given}"


def test_a_quoted_operator_is_repeated_as_an_argument():
    repeated = shlex.split(repeating(["diff", "python -c pass --sep '|' '2>&1' ''"]))[-1]
    assert split_command(repeated).words[-3:] == ["|", "2>&1", ""]


def test_the_command_is_for_any_checkout_of_the_repository(monkeypatch):
    subprocess.run(["git", "init", "--quiet"], check=True)
    Path("-my runs").mkdir()
    monkeypatch.chdir("-my runs")
    repeated = repeating(["diff", "--rev=HEAD~2", "python a.py"], {"HEAD~2": "1a" * 20})
    assert repeated == f"cd './-my runs/' && parity diff --rev {'1a' * 20} 'python a.py'"


def run_action(**inputs):
    """The shell steps, as a runner takes them. Returns the last one's process, the outputs and the job's summary."""
    known = {f"inputs.{name}": spec.get("default") for name, spec in ACTION["inputs"].items()}
    known |= {f"inputs.{name}": value for name, value in inputs.items()}
    known["steps.python.outputs.python-path"] = sys.executable

    def filled(text):
        return re.sub(r"\$\{\{ (.*?) \}\}", lambda m: next(filter(None, map(known.get, m[1].split(" || "))), ""), text)

    temp = Path("runner temp").resolve()
    temp.mkdir()
    summary, outputs = temp / "step_summary", temp / "outputs"
    summary.touch()
    env = {"RUNNER_TEMP": temp, "GITHUB_ACTION_PATH": ROOT, "GITHUB_STEP_SUMMARY": summary, "GITHUB_OUTPUT": outputs}
    for step in (step for step in ACTION["runs"]["steps"] if "run" in step):
        assert "${{" not in step["run"]
        if "if" in step and known[step["if"].removesuffix(" == ''")]:
            continue
        outputs.write_text("")
        done = subprocess.run(
            [step["shell"], "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
            env=os.environ | env | {name: filled(value) for name, value in step["env"].items()},
            cwd=filled(step.get("working-directory", ".")),
            capture_output=True,
            text=True,
        )
        known |= dict(f"steps.{step['id']}.outputs.{line}".split("=", 1) for line in outputs.read_text().splitlines())
        if done.returncode:
            break
    assert "Traceback" not in done.stdout + done.stderr
    return done, {name: filled(spec["value"]) for name, spec in ACTION["outputs"].items()}, summary.read_text()


def test_the_action_fails_on_a_divergence(other):
    done, outputs, summary = run_action(parity="parity", args=f"compare {TRACE} \\\n  {other}\n")
    assert (done.returncode, outputs["verdict"], kinds(summary)) == (1, "diverged", PAGE)
    assert "DIVERGED" in Path(outputs["out"], "report.html").read_text()
    assert re.fullmatch(r"::stop-commands::(\w+)\n.*DIVERGED.*\n::\1::\n", done.stdout, re.S)


def test_the_action_takes_a_folder_and_gives_no_shell():
    shutil.copytree(TRACE, "project/$(touch ran)")
    args = "compare '$(touch ran)' \"$(touch ran)\" --out mine"
    done, outputs, _ = run_action(parity="parity", args=args, **{"working-directory": "project"})
    assert (done.returncode, outputs) == (0, {"verdict": "identical", "out": str(Path("project/mine").resolve())})
    assert not Path("project/ran").exists()


def test_the_action_records_and_leaves_the_scripts_options_alone():
    done, outputs, summary = run_action(parity="parity", args="record -- python -c 'exit(1)' --out theirs")
    assert (done.returncode, outputs["verdict"]) == (3, "inconclusive")
    assert Path(outputs["out"]).parent.name == "runner temp"
    assert "parity record -- python -c 'exit(1)' --out theirs" in summary


@pytest.mark.parametrize(
    ("command", "args"), [("parity", ""), ("parity", "diff 'a"), ("parity", "x"), ("none", "diff")]
)
def test_the_action_refuses_bad_usage(command, args):
    done, outputs, summary = run_action(parity=command, args=args)
    assert (done.returncode, outputs["verdict"], summary) == (2, "", "")
    assert "error: " in done.stdout + done.stderr


@pytest.mark.network
@pytest.mark.slow
def test_the_action_installs_the_tool():
    done, outputs, summary = run_action(args=f"compare {TRACE} {TRACE}")
    assert (done.returncode, outputs["verdict"], kinds(summary)) == (0, "identical", PAGE), done.stdout + done.stderr
    assert not list(Path().glob("runner temp/parity-tool-*/lib/*/site-packages/torch"))
