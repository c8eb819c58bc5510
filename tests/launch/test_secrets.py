"""No secret reaches a trace or a report, from a command or from its crash."""

import re
from pathlib import Path

import pytest
from conftest import cli

from parity.trace.secrets import masked, redacted


def test_secrets_are_kept_out_of_commands():
    words = [
        "env",
        "HF_TOKEN=a1",
        "python",
        "x.py",
        "--api-key",
        "b2",
        "--hub_token=c3",
        "https://me:d4@host/",
        "--max-tokens",
        "5",
    ]
    assert not re.search(r"a1|b2|c3|d4", " ".join(redacted(words)))
    assert redacted(words)[-2:] == ["--max-tokens", "5"]


@pytest.mark.parametrize(
    "words",
    [
        ["--config", '{"lr": 0.1, "api_key": "S3CRET"}'],
        ["--config", "{'wandb': {'apiKey': 'two S3CRET words'}}"],
        ["-H", "Authorization: Bearer S3CRET"],
        ["Authorization:", "Bearer", "S3CRET"],
        ["wandb.key=S3CRET"],
        ["+logger.wandb.api_key=S3CRET"],
        ["--hfToken", "S3CRET"],
        ["--wandb_key", "S3CRET"],
        ["--db", "host=x password=S3CRET"],
        ["--data", "https://bucket/file?X-Amz-Signature=S3CRET&a=1"],
        ["postgresql://me:p@S3CRET@host/db"],
        ["sh", "-c", "python x.py --token S3CRET"],
        ["login", "hf_S3CRETabcdefghijklmnop"],
        ["--pass", "S3CRET"],
        ["--db-pw=S3CRET"],
        ["--login", "bob:S3CRET"],
        ["--login=bob@example.invalid:S3CRET"],
        ["pg://bob:S3CRET/3@db"],
        ["pg://bob:3?S3CRET@db"],
        ["bob:S3CRET@db:5432"],
        ["--data", "/files?sig=S3CRET"],
        ["eyJhbGciOiJub25lIn0.S3CRET.x"],
        ["--use", "known-S3CRET-value"],
    ],
    ids=" ".join,
)
def test_a_secret_in_any_form_is_masked(monkeypatch, words):
    monkeypatch.setenv("SERVICE_TOKEN", "known-S3CRET-value")
    assert "S3CRET" not in " ".join(redacted(words))


def test_ordinary_options_are_not_masked():
    line = "python train.py --tokenizer bert-base-uncased --max_new_tokens=5 model.lr=3e-4 --keypoints 17 monkey"
    line += " --device cuda:0 --rdzv node1:29500 model.py:Net --passes 3 --bypass x --data host:/a --at 12:30"
    assert redacted(line.split()) == line.split()


@pytest.mark.parametrize(
    "message",
    [
        "HTTPError: 401 for url: https://host/data?token=S3CRET",
        "MaxRetryError: Max retries exceeded with url: /data?sig=S3CRET (Caused by a timeout)",
        "OperationalError: cannot reach pg://bob:S3CRET/3@db",
        "ValueError: bad settings {'lr': 1, 'api_key': 'two S3CRET words'}",
        "ValueError: Namespace(lr=1, hub_token='S3CRET')",
        "RuntimeError: refused Authorization: Basic S3CRET",
        "CalledProcessError: Command '['login', '--pass', 'S3CRET']' returned non-zero exit status 1",
        "ValueError: hf_S3CRETabcdefghijklmnop is not valid",
    ],
)
def test_a_secret_in_a_crash_is_masked(message):
    assert "S3CRET" not in masked(message)
    assert masked(message).startswith(message.partition(" ")[0])


@pytest.mark.parametrize(
    "message",
    [
        "KeyError: 'loss'",
        "RuntimeError: Missing key in state_dict: layers.0.weight",
        "ValueError: token id 7 is past max_tokens=5, in the forward pass at train.py:12",
        "RuntimeError: Expected all tensors to be on the same device, but found cuda:0 and cpu",
    ],
)
def test_an_ordinary_crash_is_left_readable(message):
    assert masked(message) == message


def test_no_report_of_a_crash_holds_a_secret():
    Path("fails.py").write_text("import sys\nraise ValueError(f'{sys.argv[2]} is wrong for /data?token=S3CRET-b')")
    line = "python fails.py --pass S3CRET-a bob:S3CRET-c"
    done = cli("diff", line, line, "--junit", "runs/junit.xml", "--markdown", "runs/proof.md", expect=3)
    assert "ValueError: *** is wrong for /data?***" in " ".join(done.stdout.split())
    reports = [path for path in Path("runs").rglob("*") if path.is_file() and path.parent.name != "logs"]
    assert {".json", ".html", ".xml", ".md"} <= {path.suffix for path in reports}
    assert "S3CRET" not in done.stdout + done.stderr + "".join(path.read_text() for path in reports)
