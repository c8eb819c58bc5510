"""Recipes, public sources and scoring."""

import functools
import http.server
import threading
from pathlib import Path

import datasets
import pytest
import torch
from conftest import cli, recipe_options

from lightning_impl.modules import shard_batches
from parity.errors import UsageError
from parity.training.planning import make_plan
from parity.workloads.options import make_recipe
from parity.workloads.run_contract import build_model, export_model
from parity.workloads.text.links import filtered_rank
from parity.workloads.text.tokens import IGNORED


def test_presets_follow_the_number_of_ranks():
    two = recipe_options(preset="full", devices=2)
    assert make_recipe("mrpc", two, "cpu", nodes=2).warmup_steps == 25
    assert make_recipe("polarity", two, "cpu").learning_rate == 4e-5
    assert make_recipe("polarity", recipe_options(devices=2, learning_rate=0.1), "cpu").learning_rate == 0.1
    assert make_recipe("kgt5", two, "cpu").learning_rate is None


def test_batches_go_to_the_ranks_in_turn_and_the_tail_wraps():
    assert [shard_batches(list(range(7)), 2, rank, 3) for rank in range(3)] == [
        [[0, 1], [6, 0]],
        [[2, 3], [1, 2]],
        [[4, 5], [3, 4]],
    ]
    assert shard_batches(list(range(3)), 2, 0, 1) == [[0, 1], [2]]


@pytest.mark.parametrize(
    ("workload", "options", "message"),
    [
        ("mrpc", {"devices": 0, "clip": float("nan")}, "--devices.*--clip"),
        ("mrpc", {"mrr": True}, "mrpc has no option --mrr"),
        ("mrpc", {"preset": "tiny"}, "quick, full, offline"),
        ("mrpc", {"preset": "offline", "encoding": "gbk"}, "--encoding is for the files of --data"),
        ("kgt5", {"model": "t5", "model_size": "base"}, "give one"),
        ("mrpc", {"precision": "fp16", "accelerator": "cpu"}, "needs CUDA"),
        ("mrpc", {"accelerator": "cuda", "devices": 64}, "needs 64 GPUs"),
        ("mrpc", {"data": Path("nowhere")}, "nowhere does not exist"),
        ("mrpc", {"model": "nobody/nothing"}, "cannot fetch the model nobody/nothing"),
        ("mrpc", {"model": "./nothing"}, "not a folder"),
        ("mrpc", {"preset": "quick"}, "cannot fetch the data set.*--data"),
        ("kgt5", {"dataset": "codex-s"}, "cannot fetch the data set codex-s"),
        ("kgt5", {"preset": "full", "optimizer": "adam"}, "needs a --learning-rate"),
    ],
)
def test_nothing_that_was_named_is_replaced_or_ignored(workload, options, message):
    with pytest.raises(UsageError, match=message):
        make_plan(workload, recipe_options(**options))


def test_the_default_falls_back_and_says_so(capsys):
    plan = make_plan("mrpc", recipe_options())
    assert (plan.recipe.preset, "nyu-mll/glue" in plan.fallback) == ("offline", True)
    assert "Using the offline preset" in capsys.readouterr().err
    with pytest.raises(UsageError):
        make_plan("mrpc", recipe_options(), fall_back=False)


def test_a_graph_is_downloaded_once(tmp_path, monkeypatch):
    files = {f"triples/codex-s/{split}.txt": "Q1\tP1\tQ2\n" for split in ("train", "valid", "test")}
    for name, content in (files | {f"{kind}/en/{kind}.json": "{}" for kind in ("entities", "relations")}).items():
        (tmp_path / "site/data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "site/data" / name).write_text(content)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    options = recipe_options(preset="offline", dataset="codex-s")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("PARITY_CODEX_URL", f"http://127.0.0.1:{server.server_port}")
        first = make_plan("kgt5", options).prepared
        with pytest.raises(UsageError, match="404"):
            make_plan("kgt5", recipe_options(preset="offline", dataset="codex-m"))
        server.shutdown()
    assert (first.train, first.source) == (2, "codex-s from tsafavi/codex")
    assert make_plan("kgt5", options).prepared == first


def test_the_quick_preset_reads_the_hubs_layout(tmp_path):
    def snapshot(name):
        repository = tmp_path / "hub/hub" / name
        (repository / "refs").mkdir(parents=True)
        (repository / "refs/main").write_text("a" * 40)
        return repository / "snapshots" / ("a" * 40)

    glue = snapshot("datasets--nyu-mll--glue")
    rows = [{"sentence1": "the film", "sentence2": "a plot", "label": n % 2, "idx": n} for n in range(40)]
    for split, count in (("train", 40), ("validation", 7)):
        datasets.Dataset.from_list(rows[:count]).to_parquet(glue / f"mrpc/{split}-00000-of-00001.parquet")
    tiny = make_plan("mrpc", recipe_options(preset="offline"))
    export_model(
        tiny.workload,
        build_model(tiny.workload),
        _made(snapshot("models--google--bert_uncased_L-2_H-128_A-2")),
    )
    result = cli("mrpc", "--json", module="accelerate_impl").json
    assert (result["preset"], result["data"], result["updates"]) == ("quick", "nyu-mll/glue from the Hub", 3)
    assert result["metrics"]["examples"] == 7


def _made(folder):
    folder.mkdir(parents=True)
    return folder


def test_filtered_ranks_on_paper():
    scores = torch.tensor([-1.0, -2.0, -3.0, -3.0, -5.0])
    assert filtered_rank(scores, [0]) == 1
    assert filtered_rank(scores, [4]) == 5
    assert filtered_rank(scores, [4, 0, 2]) == 3  # Two better ones are true as well.
    assert filtered_rank(scores, [2, 1]) == 2.5  # One better, and one tied.
    assert filtered_rank(torch.full((5,), torch.nan), [0]) == 5


def test_ranking_a_small_graph():
    for split, content in {
        "train": "ann\tlikes\tbob\n",
        "valid": "ann\tlikes\tcy young\n",
        "test": "dee\tlikes\tbob\n",
    }.items():
        Path(f"{split}.txt").write_text(content)
    plan = make_plan("kgt5", recipe_options(preset="offline", data=Path(), mrr=True))
    model, scorer = build_model(plan.workload).eval(), plan.workload.scorer
    examples = plan.workload.examples()[1]
    batch = plan.workload.collate([examples[0], examples[1]])

    def log_probability(query, entity):
        labels = scorer.entities[entity][scorer.entities[entity] != IGNORED]
        return -model(
            input_ids=torch.tensor(examples[query]["input_ids"])[None].long(), labels=labels[None]
        ).loss * len(labels)

    bob, ann, cy, dee = range(4)
    with torch.no_grad():
        tail = 1 + sum(log_probability(0, rival) > log_probability(0, cy) for rival in (ann, dee))  # bob is true too.
        head = 1 + sum(log_probability(1, rival) > log_probability(1, ann) for rival in (bob, cy, dee))
        assert scorer(model, batch)["rank"].tolist() == [tail, head]


def test_grouping_by_length_keeps_every_example_and_a_random_order_of_batches():
    from parity.workloads.text.tokens import by_length

    order = [index * 37 % 1003 for index in range(1003)]
    grouped = by_length(order, lambda index: index, 10)
    batches = [grouped[first : first + 10] for first in range(0, 1000, 10)]
    assert (sorted(grouped), grouped[1000:]) == (sorted(order), order[1000:])
    assert max(max(batch) - min(batch) for batch in batches) < 100
    assert batches[:50] != sorted(batches[:50])
