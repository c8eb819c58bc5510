"""The two scripts that a team copies."""

import ast
import random
from pathlib import Path

import forked
from conftest import ROOT, compare, outcome, recipe_options

from parity.report.terminal import render
from parity.training.planning import make_plan
from parity.workloads.run_contract import build_model, export_model

TEMPLATES = [ROOT / f"examples/mrpc_{name}.py" for name in ("lightning", "accelerate")]


def test_they_are_identical_on_two_ranks(tmp_path):
    workload = make_plan("mrpc", recipe_options(preset="offline")).workload
    export_model(workload, build_model(workload), tmp_path / "bert")
    draw, words = random.Random(0), ["the", "film", "denies", "confirms", '"']
    for split, count in (("train", 45), ("dev", 11)):
        rows = (f"{n % 2}\t1\t2\t{' '.join(draw.choices(words, k=1 + n % 5))}\ta plot\n" for n in range(count))
        Path(f"{split}.tsv").write_text("\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n" + "".join(rows))
    flags = f"--model {tmp_path}/bert --data {tmp_path} --epochs 2 --batch-size 4 --accumulate 4 --warmup-steps 1"
    env = {"HF_DATASETS_CACHE": tmp_path / "datasets"}
    result = compare(
        *(forked.record([str(path), *flags.split()], tmp_path / path.stem, 2, env=env) for path in TEMPLATES)
    )
    assert (outcome(result), result.updates) == (("identical",), 4), render(result)


def test_they_import_nothing_of_ours():
    for path in TEMPLATES:
        imports = [
            ast.unparse(node) for node in ast.walk(ast.parse(path.read_text())) if "Import" in type(node).__name__
        ]
        assert imports and not [line for line in imports if "parity" in line or "_impl" in line]
