"""A knowledge graph as prompts and answers: CoDEx's triples, KGT5's own folder, or tables of either."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from parity.errors import UsageError
from parity.workloads.files.splits import find_file, find_splits, nearby
from parity.workloads.files.tables import Row, parse_json, read_table
from parity.workloads.files.text import read_lines, read_text, tidy
from parity.workloads.readers import Corpus, Files

_TRIPLES = {"head": ["subject"], "relation": ["predicate"], "tail": ["object"]}
_PROMPTS = {"prompt": ["input", "inputs"], "answer": ["target", "output", "outputs"]}
_NAMES = {"id": ["entity", "relation"], "label": ["name"]}


class Query(NamedTuple):
    question: tuple[str, ...]
    """What is asked, in ids: two entities may share a name."""
    prompt: str
    answer: str
    """The answer's id."""


def locate(path: Path, dataset: str | None) -> Files:
    name = dataset or "codex-s"
    if path.is_file():
        raise UsageError(f"--data {path} is a file. For kgt5, give the folder that holds train and valid.")
    folders = [*nearby(path, name.lower(), "data"), path / "triples" / name, path / "data/triples" / name]
    for folder in filter(Path.is_dir, folders):
        if "train" not in (files := find_splits(folder)):
            continue
        if "validation" not in files:
            raise UsageError(f"{folder} has no valid.txt, or other validation file.")
        for kind, one in (("entities", "entity"), ("relations", "relation")):
            places = (folder, folder / kind / "en", folder.parent.parent / kind / "en")
            found = (find_file(place, f"{kind}.json", f"{one}2name.txt") for place in places)
            files[kind] = [file for file in found if file][:1]
        files["entity strings"] = [file for file in [find_file(folder, "entity_strings.txt")] if file]
        return files
    raise UsageError(f"{path} has no graph. Expected train.txt and valid.txt there, or under {name}/.")


def _names(paths: list[Path]) -> dict[str, str]:
    if not paths:
        return {}
    if (path := paths[0]).suffix.lower() != ".json":
        return {row.text("id"): row.text("label") for row in read_table(path, _NAMES, headless=True)}
    entries = parse_json(path, read_text(path))
    if not isinstance(entries, dict):
        raise UsageError(f'{path}, line 1: expected an object such as {{"Q1": {{"label": "a name"}}}}.')
    labels = {key: entry.get("label") if isinstance(entry, dict) else entry for key, entry in entries.items()}
    return {key: tidy(str(label)) for key, label in labels.items() if label}


def _queries(row: Row, entities: dict[str, str], relations: dict[str, str]) -> list[Query]:
    if "prompt" in row.cells:
        return [Query((row.text("prompt"),), row.text("prompt"), row.text("answer"))]
    head, relation, tail = map(row.text, _TRIPLES)
    link = relations.get(relation, relation)
    return [
        Query(("tail", head, relation), f"predict tail: {entities.get(head, head)} | {link} |", tail),
        Query(("head", tail, relation), f"predict head: {entities.get(tail, tail)} | {link} |", head),
    ]


def _unlabelled(kind: str, ids: Iterable[str], names: dict[str, str]) -> list[str]:
    missing = len(set(ids) - names.keys())
    return [f"{missing:,} {kind} ids have no label, and stand for themselves."] if missing else []


def read(files: Files, seed: int) -> Corpus:
    entities, relations = _names(files["entities"]), _names(files["relations"])
    splits = {
        split: [
            query
            for path in files.get(split, [])
            for row in read_table(path, _TRIPLES, _PROMPTS, headless=True)
            for query in _queries(row, entities, relations)
        ]
        for split in ("train", "validation", "test")
    }
    every = [query for queries in splits.values() for query in queries]
    listed = [line for path in files["entity strings"] for _, line in read_lines(path)]
    from_triples = [query for query in every if len(query.question) > 1]
    ids = dict.fromkeys([*([] if from_triples else listed), *(query.answer for query in every)])
    place = {entity: index for index, entity in enumerate(ids)}
    asked, true = {query.question for query in splits["validation"]}, defaultdict(set)
    for query in every:
        if query.question in asked:
            true[query.question].add(place[query.answer])
    train, validation = (
        [{"text": query.prompt, "answer": entities.get(query.answer, query.answer)} for query in splits[split]]
        for split in ("train", "validation")
    )
    bare = sum(len(query.question) == 1 and " " not in query.prompt for query in every)
    notices = [f"{bare:,} prompts are a single word. If these lines are triples, they lack a column."] if bare else []
    return Corpus(
        train,
        validation,
        notices
        + _unlabelled("entity", (query.answer for query in from_triples), entities)
        + _unlabelled("relation", (query.question[2] for query in from_triples), relations),
        [entities.get(entity, entity) for entity in ids],
        [[place[q.answer], *sorted(true[q.question] - {place[q.answer]})] for q in splits["validation"]],
    )
