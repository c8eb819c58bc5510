"""The table of stages answers for everything that a trace holds."""

import base64
import re
import shutil
from types import SimpleNamespace

from conftest import ROOT, compare
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from parity.compare.evidence import Evidence, Found
from parity.compare.table import STAGES
from parity.compare.warnings import WATCHES
from parity.report.advice import advise
from parity.trace import schema
from parity.trace.format import decode, encode, pack
from parity.trace.reader import Trace


def test_every_field_of_an_update_belongs_to_a_stage():
    recorded = {field.name for kind in (schema.Update, schema.Micro) for field in structs.fields(kind)}
    assert recorded - {name for stage in STAGES for name in stage.reads.split()} == {"n", "detail"}


def test_stages_depend_only_on_earlier_ones():
    for place, stage in enumerate(STAGES):
        assert set(stage.depends) <= {earlier.name for earlier in STAGES[:place]}


def patterns(kind=Evidence):
    return [each for child in kind.__subclasses__() for each in (child, *patterns(child))]


def bare(cause):
    return SimpleNamespace(cause=cause, side=None)


def test_every_cause_has_advice_and_a_row_in_the_manual():
    causes = {kind.cause for kind in patterns() if hasattr(kind, "cause")}
    assert all(advise(Found(bare(cause), None, 1)) for cause in causes)
    documented = re.findall(r"^\| `([\w-]+)` \|", (ROOT / "docs/causes.md").read_text(), re.M)
    in_order = [cause for stage in STAGES for cause in stage.causes]
    assert documented[: len(in_order)] == in_order
    assert set(documented) == causes
    assert len(documented) == len({*in_order, "nondeterminism"}) + len(WATCHES)


def test_the_manual_has_this_table():
    rows = (
        [stage.name, stage.when.value, stage.on.value, ", ".join(f"`{c}`" for c in stage.causes), stage.replay.value]
        for stage in STAGES
    )
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    assert table in (ROOT / "docs/architecture.md").read_text(), f"It should read:\n{table}"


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
