"""The table of stages answers for everything that a trace holds."""

import base64
import re
import shutil
import tomllib
from dataclasses import replace

import jinja2
import msgspec
import pytest
from conftest import ROOT, compare
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from parity.compare import causes, engine, modes
from parity.compare.causes import CAUSES, EXPLANATIONS
from parity.compare.comparators import Comparator
from parity.compare.evidence import explained_by, found
from parity.compare.noise_floor import NoiseFloor
from parity.compare.sketches import Tolerance
from parity.compare.stages import loss
from parity.compare.table import STAGES, On, Stage, check
from parity.report.conclusion import conclude
from parity.trace import schema
from parity.trace.format import decode, encode, pack
from parity.trace.reader import Trace


def test_every_field_of_an_update_belongs_to_a_stage():
    recorded = {field.name for kind in (schema.Update, schema.Micro) for field in structs.fields(kind)}
    assert recorded - {name for stage in STAGES.values() for name in stage.reads.split()} == {"n", "detail"}


KINDS = ("plain", "replayed", "whole", "resumed", "resharded", "drifted")


@pytest.mark.parametrize("mode", [modes.replayed(None, Tolerance(), True), modes.equivalent(NoiseFloor())])
def test_stages_depend_only_on_earlier_ones(mode):
    for place, (_, checks) in enumerate(mode.stages):
        assert set(checks.depends) <= {earlier.name for earlier, _ in mode.stages[:place]}


def test_every_cause_has_a_fix_and_a_row_in_the_manual():
    documented = re.findall(r"^\| `([\w-]+)` \|", (ROOT / "docs/causes.md").read_text(), re.M)
    in_order = [cause for stage in STAGES for cause, spec in CAUSES.items() if spec.stage == stage]
    assert documented[: len(in_order)] == in_order
    assert sorted(documented) == sorted(CAUSES)
    assert all(spec.fixes for spec in CAUSES.values())


def test_the_specs_name_only_what_exists():
    specs = CAUSES | EXPLANATIONS
    for spec in specs.values():
        for source in spec.patterns.values():
            assert jinja2.Environment().parse(source)
        for fix in spec.fixes.values():
            cause, _, name = (fix.like or "").partition(".")
            assert set(fix.patterns) <= spec.patterns.keys() | specs["any"].patterns.keys()
            assert name in ("", *specs[cause].fixes) if fix.like else fix.torch
    source = "".join(file.read_text() for file in (ROOT / "parity").rglob("*.py"))
    for cause, pattern in re.findall(r'found\(\s*"([\w-]+)",\s*"([\w-]+)"', source):
        assert pattern in specs[cause].patterns | specs["any"].patterns


def test_the_manual_has_this_table():
    def row(stage):
        kinds = {kind: checks for kind in KINDS if (checks := getattr(stage, kind)) and checks.detectors}
        return f"| {stage.name} | {next(iter(kinds.values())).when.value} | {', '.join(kinds)} |"

    table = "\n".join(map(row, STAGES.values()))
    assert table in (ROOT / "docs/architecture.md").read_text(), f"It should read:\n{table}"


def with_a_stage(*detectors, **how):
    mode = modes.plain()
    return replace(mode, stages=[(Stage("forward", ""), check(*detectors, **how)), *mode.stages])


def test_the_manuals_new_cause_works(traces, monkeypatch, tmp_path):
    spec, source = re.findall(r"```\w+\n(.*?)```", manual("Adding a cause"), re.S)
    for table in (CAUSES, causes._SPECS):
        monkeypatch.setitem(table, "loss-sign", msgspec.convert(tomllib.loads(spec)["loss-sign"], causes.CauseSpec))
    exec(source, scope := dict(vars(loss)))
    sound = traces("images_torch.py")
    file = shutil.copytree(sound.path, tmp_path / "negated") / "rank-0.jsonl"
    records = list(map(decode, file.read_bytes().splitlines()))
    first = next(record for record in records if record["kind"] == "update")["micro"][0]["loss"]
    first.update(value=-first["value"], digest=other_digest(first["digest"], 0))
    file.write_bytes(b"".join(map(encode, records)))
    mode = with_a_stage(explained_by(scope["_negated"])(loss.loss), on=On.MICRO)
    finding = conclude(engine.compare(sound, Trace.open(file.parent), mode, ("A", "B"))).findings[0]
    assert (finding.cause, finding.evidence) == ("loss-sign", "B gives backward the negative of the loss of A.")
    assert finding.fix == "minimise the same quantity in both."


def test_the_manuals_new_comparator_works(traces):
    source = re.search(r"```python\n(.*?)```", manual("Adding a comparator"), re.S)[1]
    exec(source, scope := {"Comparator": Comparator, "Tolerance": Tolerance})
    plain, mode = traces("images_torch.py"), modes.plain(scope["Growing"]())
    verdicts = [engine.compare(plain, traces("images_torch.py", c), mode).verdict for c in ("rounding", "nesterov")]
    assert verdicts == ["close", "diverged"]


def manual(heading):
    return (ROOT / "docs/architecture.md").read_text().split(f"### {heading}\n")[1].split("\n#")[0]


def fails(*given):
    raise KeyError("broken")


def test_an_explainer_that_fails_hides_no_verdict(traces):
    sound, changed = traces("images_torch.py"), traces("images_torch.py", "nesterov")
    detector = explained_by(fails)(lambda pair: found("topology", "each-alone", side=pair.b.who))
    later = engine.compare(sound, changed)
    later.explain("optimizer", fails)
    outcomes = [
        engine.compare(sound, sound, with_a_stage(detector)),
        engine.compare(sound, changed, replace(modes.plain(), explainers=(fails,))),
        later,
    ]
    for result in map(conclude, outcomes):
        assert (result.verdict, "KeyError('broken')" in " ".join(result.notes)) == ("diverged", True)
    unworded = conclude(engine.compare(sound, sound, with_a_stage(lambda pair: found("topology", "no-group"))))
    assert (unworded.verdict, "Parity failed to explain" in unworded.findings[0].evidence) == ("diverged", True)


def test_a_check_that_fails_is_no_pass(traces):
    result = conclude(engine.compare(*[traces("images_torch.py")] * 2, with_a_stage(fails)))
    assert (result.verdict, "KeyError('broken')" in result.reason) == ("inconclusive", True)


def test_only_what_was_compared_is_said_to_agree(traces):
    result = compare(traces("images_torch.py"), traces("images_torch.py", "clamps-weights"))
    assert (result.findings[0].cause, result.findings[0].agreed) == ("optimizer", "Batches agree up to here.")


def other_digest(digest, bit):
    return f"{int(digest, 16) ^ (1 << bit):016x}"


def change(holder, key, bit):
    value = holder[key]
    if isinstance(value, dict) and "detail" in value:  # Tensors: one of them, and so the joint digest too.
        summaries = schema.Packed(value["detail"]["tensors"], base64.b64decode(value["detail"]["packed"])).summaries()
        number = sorted(summaries)[bit % len(summaries)]
        summaries[number] = summaries[number][0] ^ (1 << bit), summaries[number][1]
        value.update(digest=other_digest(value["digest"], bit), detail=pack(summaries))
    elif isinstance(value, bool):
        holder[key] = not value
    elif isinstance(value, int | float):
        holder[key] = value + type(value)(1 + bit)
    else:
        holder[key] = other_digest(value, bit) if re.fullmatch("[0-9a-f]{16}", value) else f"{value}{bit}"


def deciding_fields(record):
    """Each field that decides a verdict by itself, as its holder and key. Those before the loss only explain."""
    if record["kind"] == "start":
        yield record, "world"
    elif record["kind"] == "update":
        yield from ((record, key) for key in ("gradients", "weights", "buffers"))
        yield from ((tensor, "digest") for tensor in record.get("tensors", ()))
        yield from ((micro["loss"], "digest") for micro in record["micro"])
        yield record["optimizer"]["lr"], 0
        for group in record["optimizer"].get("settings", ()):
            yield from ((group, key) for key in ("momentum", "dampening", "weight_decay", "nesterov", "maximize"))
    elif record["kind"] == "evaluation":
        yield record, "examples"
        yield from ((record[kind], key) for kind in ("outputs", "last") for key in record[kind])
    elif record["kind"] == "end":
        yield from ((record, key) for key in ("weights", "ending"))
    else:
        yield record["numbers"], "accuracy"


@settings(max_examples=400)
@given(st.sampled_from(["rank-0.jsonl"] * 9 + ["metrics.jsonl"]), st.integers(0, 63), st.booleans(), st.data())
def test_a_change_in_any_deciding_field_is_no_pass(traces, tmp_path_factory, name, bit, first, data):
    sound = traces("images_torch.py")
    folder = shutil.copytree(sound.path, tmp_path_factory.mktemp("changed") / "trace")
    records = list(map(decode, (folder / name).read_bytes().splitlines()))
    fields = [field for record in records for field in deciding_fields(record)]
    change(*fields[data.draw(st.integers(0, len(fields) - 1))], bit)
    (folder / name).write_bytes(b"".join(map(encode, records)))
    both = (Trace.open(folder), sound) if first else (sound, Trace.open(folder))
    assert not compare(*both).passed
