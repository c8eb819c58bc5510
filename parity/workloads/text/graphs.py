"""A knowledge graph as prompts and answers: CoDEx's triples, KGT5's own folder, or tables of either."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from parity.errors import UsageError
from parity.workloads.text.corpus import Corpus, Files
from parity.workloads.text.files import Reading, tidy
from parity.workloads.text.tables import Row, find_file, find_splits, nearby, parse_json, read_table, share_of_names

_TRIPLES = {
    "head": ["subject", "source", "src", "from"],
    "relation": ["predicate", "rel", "property"],
    "tail": ["object", "target", "dst", "to"],
}
_PROMPTS = {"prompt": ["input", "inputs", "question", "source"], "answer": ["target", "output", "outputs"]}
_ROWS_FOR_A_RELATION = 5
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


def _names(reading: Reading, paths: list[Path]) -> dict[str, str]:
    if not paths:
        return {}
    if (path := paths[0]).suffix.lower() != ".json":
        return {row.text("id"): row.text("label") for row in read_table(reading, path, _NAMES, headless=True)}
    entries = parse_json(path, reading.text(path))
    if not isinstance(entries, dict):
        raise UsageError(f'{path}, line 1: expected an object such as {{"Q1": {{"label": "a name"}}}}.')
    labels = {key: entry.get("label") if isinstance(entry, dict) else entry for key, entry in entries.items()}
    return {key: tidy(str(label)) for key, label in labels.items() if label}


def _queries(row: Row, entities: dict[str, str], relations: dict[str, str]) -> list[Query]:
    if "prompt" in row.cells:
        return [Query((row.text("prompt"),), row.text("prompt"), row.text("answer"))]
    head, relation, tail = (sys.intern(row.text(column)) for column in _TRIPLES)
    link = relations.get(relation, relation)
    return [
        Query(("tail", head, relation), f"predict tail: {entities.get(head, head)} | {link} |", tail),
        Query(("head", tail, relation), f"predict head: {entities.get(tail, tail)} | {link} |", head),
    ]


def _unlabelled(kind: str, ids: Iterable[str], names: dict[str, str]) -> list[str]:
    missing = len(set(ids) - names.keys())
    return [f"{missing:,} {kind} ids have no label, and stand for themselves."] if missing else []


def _refuse_headers(firsts: list[Row], queries: list[Query]) -> None:
    """Under names that we do not know, a header is a first row that has nothing in common with the other rows."""
    triples = [(*query.question[1:], query.answer) for query in queries if query.question[:-2] == ("tail",)]
    uses = Counter(chain.from_iterable(triples))
    uses.subtract(row.text(column) for row in firsts for column in row.cells)
    telling = len(triples) > _ROWS_FOR_A_RELATION * len({triple[1] for triple in triples})
    worded = sum(" " in query.prompt for query in queries) >= max(_ROWS_FOR_A_RELATION, len(queries) - len(firsts))
    for row in firsts:
        cells, layout = list(map(row.text, row.cells)), _PROMPTS if "prompt" in row.cells else _TRIPLES
        alone = worded and " " not in cells[0] if layout is _PROMPTS else telling and not any(map(uses.get, cells))
        if alone or share_of_names(cells, layout) > 0.5:
            raise row.error(f"this looks like a header. Begin the file with one that reads {', '.join(layout)}")


def read(files: Files, reading: Reading) -> Corpus:
    entities, relations = _names(reading, files["entities"]), _names(reading, files["relations"])
    splits: dict[str, list[Query]] = {"train": [], "validation": [], "test": []}
    firsts: dict[Path, Row] = {}
    for split, queries in splits.items():
        for path in files.get(split, []):
            for row in read_table(reading, path, _TRIPLES, _PROMPTS, headless=True):
                firsts.setdefault(path, row)
                queries += _queries(row, entities, relations)
    every = [query for queries in splits.values() for query in queries]
    _refuse_headers([row for row in firsts.values() if row.headless], every)
    listed = [line for path in files["entity strings"] for _, line in reading.lines(path)]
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
