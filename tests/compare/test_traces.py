"""Comparison on stored traces. The fixtures are two ranks of tests/scripts/two_ranks.py, in format 1."""

import json
import re
import shutil
import tracemalloc
import zlib
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import pytest
from conftest import FIXTURES, outcome
from hypothesis import given
from hypothesis import strategies as st

import parity
from parity.commands.main import main
from parity.compare.matching import match_tensors
from parity.report import html, terminal
from parity.report.junit import write_junit
from parity.trace import format as trace_format
from parity.trace.baseline import write_baseline
from parity.trace.manifest import take_metrics, write_manifest
from parity.trace.reader import Trace
from parity.trace.schema import NO_SKETCH, Packed, Tensor

TRACE = FIXTURES / "trace-1"


def edited(edit, name="edited", rank=1):
    """A copy of the fixture, with `edit` applied to one rank's records."""
    path = shutil.copytree(TRACE, Path(name)) / f"rank-{rank}.jsonl"
    records = list(map(trace_format.decode, path.read_bytes().splitlines()))
    edit(records)
    path.write_bytes(b"".join(trace_format.encode(record | {"n": n}) for n, record in enumerate(records)))
    return path.parent


def flip_a_weight(records):
    stage = records[3]["weights"]
    summaries = msgspec.convert(stage["detail"], Packed).summaries()
    summaries[2] = summaries[2][0] ^ 1, summaries[2][1]
    stage.update(digest="1" * 16, detail=trace_format.pack(summaries))


def swap_two_batches(records):
    records[2]["micro"], records[3]["micro"] = records[3]["micro"], records[2]["micro"]


def test_format_1_opens_whole():
    result = parity.compare_traces(TRACE, FIXTURES / "baseline-1.jsonl")
    assert (result.verdict, result.updates, result.ranks) == ("identical", 8, 2)


def test_format_2_opens_whole():
    result = parity.compare_traces(FIXTURES / "trace-2", FIXTURES / "baseline-2.jsonl")
    assert (result.verdict, result.updates, result.coverage.files) == ("identical", 4, 1)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (flip_a_weight, ("diverged", "optimizer", 3)),
        (swap_two_batches, ("diverged", "data-order", 2)),
        (lambda records: records.pop(4), ("diverged", "data-order", 4)),
        (lambda records: records.pop(8), ("diverged", "run-length", 8)),
        (lambda records: records.pop(), ("inconclusive",)),
        (lambda records: records.clear(), ("inconclusive",)),
        (lambda records: records[-1].update(ending="KeyError"), ("inconclusive",)),
    ],
)
def test_the_check_can_fail(edit, expected):
    path = edited(edit)
    for other in (TRACE, FIXTURES / "baseline-1.jsonl"):
        assert outcome(parity.compare_traces(other, path)) == expected


def test_a_missing_rank_is_never_identical():
    (shutil.copytree(TRACE, Path("copy")) / "rank-1.jsonl").unlink()
    for other in (TRACE, "copy"):
        result = parity.compare_traces(other, "copy")
        assert (result.verdict, result.findings) == ("inconclusive", [])
        assert "no trace of rank 1" in result.reason


@given(st.sampled_from(["rank-0.jsonl", "rank-1.jsonl", "trace.json"]), st.floats(0, 0.999), st.booleans())
def test_no_damage_passes(tmp_path_factory, name, place, cut):
    path = shutil.copytree(TRACE, tmp_path_factory.mktemp("damaged") / "trace") / name
    content = bytearray(path.read_bytes()[:-1])
    at = int(place * len(content))
    content[at] ^= 4
    path.write_bytes(content[:at] if cut else content + b"\n")
    try:
        assert parity.compare_traces(path.parent, path.parent).verdict == "inconclusive"
    except parity.UsageError as error:
        assert re.search("damaged|newer", str(error))


def test_a_newer_trace_is_refused_clearly():
    manifest = shutil.copytree(TRACE, Path("newer")) / "trace.json"
    manifest.write_text(manifest.read_text().replace('"version":1', '"version":4'))
    with pytest.raises(parity.UsageError, match=r"version 4.*Upgrade Parity"):
        parity.compare_traces(TRACE, "newer")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda records: records[2].update(moments={"digest": "0" * 16}), "line 3: .*unknown field `moments`"),
        (lambda records: records[2]["micro"][0].update(attention=[]), "line 3: .*unknown field `attention`"),
        (lambda records: records[4].update(kind="checkpoint"), "line 5: .*'checkpoint'"),
        (lambda records: records[1]["weights"].update(sketch="large"), r"line 2: .*`\$.weights.sketch`"),
        (lambda records: records[1]["weights"]["detail"].update(tensors=[[0, 9]]), "line 2: .*each tensor"),
        (lambda records: records[1].pop("gradients"), "line 2: .*missing required field `gradients`"),
        (lambda records: records.pop(0), "line 1: it does not begin with a start"),
        (lambda records: records.append(records[3]), "line 11: a record is out of its place"),
    ],
)
def test_what_the_reader_does_not_know_is_refused(capsys, edit, message):
    assert main(["compare", str(TRACE), str(edited(edit))]) == 2
    assert re.search(message, capsys.readouterr().err)


def conflicted(lines):
    return [*lines[:4], b"<<<<<<< HEAD\n", lines[4], b"=======\n", lines[4], b">>>>>>> main\n", *lines[5:]]


def nested(lines):
    body = b'"n":2,"kind":' + b"[" * 100_000 + b"]" * 100_000 + b"}"
    return [*lines[:3], b'{"crc":"%08x",%s\n' % (zlib.crc32(body), body), *lines[4:]]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (conflicted, "merge conflict at line 5"),
        (lambda lines: [b"<<<<<<< HEAD\n", *lines], "merge conflict at line 1"),
        (lambda lines: [b"version https://git-lfs.github.com/spec/v1\n", b"size 9\n"], "Git LFS pointer at line 1"),
        (nested, "line 4: it is nested too deeply"),
    ],
)
def test_a_spoiled_baseline_is_refused_with_the_cause_and_the_line(spoil, message):
    Path("base").write_bytes(b"".join(spoil((FIXTURES / "baseline-1.jsonl").read_bytes().splitlines(keepends=True))))
    with pytest.raises(parity.UsageError, match=message):
        parity.compare_traces("base", TRACE)


def test_a_baseline_survives_git_on_windows():
    Path("crlf").write_bytes(
        b"\xef\xbb\xbf" + (FIXTURES / "baseline-1.jsonl").read_bytes().replace(b"\n", b"\r\n") + b"\r\n"
    )
    assert parity.compare_traces("crlf", TRACE).verdict == "identical"


def reformatted(content, **how):
    return "".join(json.dumps(json.loads(line), **how) + "\n" for line in content.splitlines()).encode()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "saved",
    [
        lambda content: content.replace(b"\n", b"\r"),
        reformatted,
        lambda content: reformatted(content, sort_keys=True),
        lambda content: reformatted(content, sort_keys=True, separators=(",", ":")),
    ],
)
def test_a_baseline_survives_a_formatter(version, saved):
    clean, trace = FIXTURES / f"baseline-{version}.jsonl", FIXTURES / f"trace-{version}"
    Path("base").write_bytes(saved(clean.read_bytes()))
    result, expected = (parity.compare_traces(path, trace) for path in ("base", clean))
    assert (result.verdict, result.coverage) == ("identical", expected.coverage)


def test_spaces_do_not_excuse_a_line_from_its_checksum():
    Path("base").write_bytes(
        reformatted((FIXTURES / "baseline-2.jsonl").read_bytes()).replace(b'"rank": 0', b'"rank": 1')
    )
    with pytest.raises(parity.UsageError, match="line 2: it does not match its checksum"):
        parity.compare_traces("base", TRACE)


def with_metrics(name, *lines):
    folder = shutil.copytree(TRACE, Path(name))
    Path("reported").write_text("\n".join(map(json.dumps, lines)))
    write_manifest(folder, Trace.open(folder).amended(metrics=take_metrics(Path("reported"), folder)[0]).manifest)
    return folder


@pytest.mark.parametrize(
    ("mine", "theirs", "verdict"),
    [
        ({"accuracy": 2 / 3, "seconds": 1.0}, {"accuracy": 0.6666666865348816, "seconds": 9.0}, "identical"),
        ({"accuracy": 0.7}, {"accuracy": 0.700001}, "diverged"),
        ({"examples": 10**9}, {"examples": 10**9 + 1}, "diverged"),
        ({"predictions": [0, 1, 1]}, {"predictions": [1, 0, 1]}, "diverged"),
        ({"val": {"answer": "a"}}, {"val": {"answer": "b"}}, "diverged"),
        ({"accuracy": 0.8}, {"accuracy": None}, "diverged"),
        ({"accuracy": 0.8}, {"accuracy": [0.1]}, "diverged"),
        ({"accuracy": 0.8}, {"accuracy": {"mean": 0.1}}, "diverged"),
        ({"loss": float("nan")}, {"loss": float("nan")}, "inconclusive"),
    ],
)
def test_reported_metrics(mine, theirs, verdict):
    assert parity.compare_traces(with_metrics("a", mine), with_metrics("b", theirs)).verdict == verdict


def test_a_metric_that_is_taken_for_a_timing_is_listed():
    both = (with_metrics(name, {"val": {"loss_duration": value}}) for name, value in (("a", 0.5), ("b", 0.7)))
    assert (
        "the reported val.loss_duration, taken for timing by name" in parity.compare_traces(*both).coverage.not_covered
    )


@pytest.mark.parametrize(
    ("second", "verdict"), [(lambda records: None, "identical"), (flip_a_weight, "diverged"), (None, "inconclusive")]
)
def test_each_backend_of_a_workloads_baseline_is_compared(second, verdict):
    def written(name, *folders):
        labelled = zip(folders, ("lightning", "accelerate"), strict=False)
        command = ["python", "-m", "a_backend"]
        write_baseline([Trace.open(path).amended(label=label, command=command) for path, label in labelled], Path(name))
        return name

    changed = written("b", TRACE, *([edited(second)] if second else []))
    assert parity.compare_traces(written("a", TRACE, TRACE), changed).verdict == verdict
    assert parity.compare_traces(changed, "a").verdict == verdict


def test_users_text_stays_text():
    markup = '<script>alert("x")</script>\x1b[31m[bold]]]>'

    def rename(records):
        records[1]["tensors"][2]["name"] = markup

    first = edited(rename, "a")
    second = edited(lambda records: (rename(records), flip_a_weight(records)), "b")
    write_manifest(second, Trace.open(second).amended(label=markup, command=[markup]).manifest)
    result = parity.compare_traces(first, second)
    text, page = terminal.render(result), html.render(result)
    write_junit(Path("junit.xml"), markup, result.verdict, markup, text)
    assert result.findings[0].subject == markup
    assert '<script>alert("x")</script>\\x1b[31m[bold]' in text
    assert "&lt;script&gt;" in page
    assert not re.search("<script|\x1b|https?:", page)
    assert ElementTree.parse("junit.xml").find(".//failure").text == text


def test_tensors_match_across_prefixes_and_order():
    def tensors(*entries):
        return [Tensor(name, "", "parameter", layout, name[:1], NO_SKETCH) for name, layout in entries]

    mine = tensors(("a.weight", "f[2]"), ("b.weight", "f[2]"))
    assert match_tensors(mine, tensors(("net.b.weight", "f[2]"), ("net.a.weight", "f[2]"))) == {0: 1, 1: 0}
    assert match_tensors(mine, tensors(("0.weight", "f[2]"), ("1.weight", "f[2]"))) == {0: 0, 1: 1}
    assert match_tensors(mine, tensors(("x.head", "f[3]"), ("x.b.weight", "f[2]"))) == {1: 1}


def lengthened(updates):
    def lengthen(records):
        records[2:-1] = (records[2] | {"update": update} for update in range(2, updates + 1))

    folder = edited(lengthen, f"long-{updates}", rank=0)
    shutil.copy(folder / "rank-0.jsonl", folder / "rank-1.jsonl")
    return folder


@pytest.mark.parametrize("sizes", [(500, 2500), pytest.param((10_000, 100_000), marks=pytest.mark.slow)], ids=str)
def test_memory_and_the_report_do_not_grow_with_the_run(sizes):
    peaks = []
    for updates in sizes:
        folder = lengthened(updates)
        tracemalloc.start()
        result = parity.compare_traces(folder, folder)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert (result.verdict, result.updates) == ("identical", updates)
        assert len(html.render(result)) < 200_000
    assert peaks[1] < 1.2 * peaks[0]
