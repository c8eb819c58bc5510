"""Finds a recipe's data and model, and prepares them once. With a warm cache this imports no framework."""

import json
import os
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from parity.console import say, short
from parity.errors import UsageError
from parity.storage import cache_folder, cached, file_digest, text_digest
from parity.workloads.files.text import check_size
from parity.workloads.generated import generate
from parity.workloads.readers import Corpus, Files, kgt5, mrpc, polarity
from parity.workloads.recipe import Recipe
from parity.workloads.sources import fetch_data, fetch_model, tokenizer_files, weight_files

READERS = {"mrpc": mrpc, "polarity": polarity, "kgt5": kgt5}
# An upgrade of any of these may change the tokens, and must not be hidden by the cache.
_PACKAGES = ("transformers", "tokenizers", "datasets", "pyarrow", "torch", "numpy")


@dataclass(frozen=True)
class Prepared:
    folder: str
    """Holds `tokens.safetensors`, `config.json` and `tokenizer/`."""
    weights: str | None
    """The folder with the pretrained weights, if any."""
    source: str
    """Where the data came from, in words."""
    train: int
    validation: int
    pad_id: int
    digest: str
    """Of the tokens: equal for equal examples, whatever files they came from."""
    notices: list[str]


@dataclass(frozen=True)
class Sources:
    files: Files | None
    """None for generated data."""
    description: str
    model: Path | None
    """The folder with the configuration and tokenizer; None for generated ones."""


def find_sources(recipe: Recipe) -> Sources:
    path, description = None, "generated from the seed"
    if recipe.data:
        path, description = Path(recipe.data), short(recipe.data)
        if not path.exists():
            raise UsageError(f"--data {description} does not exist.")
    elif recipe.preset != "offline" or recipe.dataset:
        path, description = fetch_data(recipe.workload, recipe.dataset)
    files = READERS[recipe.workload].locate(path, recipe.dataset) if path else None
    if files and recipe.data and (first := next(iter(files.values()))[0]) != path:
        description = short(first.parent)
    model = None
    if recipe.model:
        model = fetch_model(recipe.model, weights=True)
    elif recipe.model_size or recipe.preset != "offline":
        model = fetch_model("google-t5/t5-small", weights=False)
    return Sources(files, description, model)


def read_corpus(workload: str, files: Files | None, seed: int) -> Corpus:
    corpus: Corpus = READERS[workload].read(files, seed) if files else generate(workload, seed)
    if not corpus.train or not corpus.validation:
        raise UsageError("the data has too few rows: training and validation each need at least one.")
    return corpus


def _contents(paths: list[Path]) -> list[tuple[str, str]]:
    files = [file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
    return [(file.name, file_digest(file)) for file in files if file.is_file()]


def _cache_key(recipe: Recipe, sources: Sources) -> str:
    files = sources.files or {}
    for path in (path for paths in files.values() for path in paths):
        check_size(path)
    seeded = not files or recipe.workload == "polarity" or files.get("validation") == []
    return text_digest(
        recipe.workload,
        (recipe.seed if seeded else None, bool(recipe.model), recipe.model_size),
        {part: _contents(paths) for part, paths in files.items()},
        sources.model and _contents(tokenizer_files(sources.model)),
        [version(package) for package in _PACKAGES],
        os.environ.get("PARITY_ENVIRONMENT"),  # Under `parity upgrade`, each set of packages prepares its own.
        _contents(sorted(Path(__file__).parent.rglob("*.py"))),
    )


def _check_weights(folder: Path) -> None:
    from safetensors import SafetensorError, safe_open

    for path in weight_files(folder):
        try:
            if path.suffix == ".safetensors":
                safe_open(path, "numpy").keys()
        except SafetensorError as error:
            raise UsageError(f"the weights in {path} are damaged: {error}.") from None


def prepare(recipe: Recipe, sources: Sources) -> Prepared:
    weights = sources.model if recipe.model else None
    if weights:
        _check_weights(weights)
    folder = cache_folder("prepared") / f"{recipe.workload}-{_cache_key(recipe, sources)}"
    with cached(folder) as scratch:
        if scratch:
            corpus = read_corpus(recipe.workload, sources.files, recipe.seed)
            say(f"Tokenising {len(corpus.train) + len(corpus.validation):,} examples, once")
            from parity.workloads.tokenise import write_prepared

            write_prepared(scratch, recipe, corpus, sources.model)
    try:
        facts = json.loads((folder / "facts.json").read_text())
        whole = facts["digest"] == file_digest(folder / "tokens.safetensors")
    except (OSError, ValueError, KeyError):
        whole = False
    if not whole:
        raise UsageError(f"the prepared data in {folder} is damaged. Delete that folder, and it will be made again.")
    facts["validation"] = min(facts["validation"], recipe.eval_limit or facts["validation"])
    return Prepared(str(folder), str(weights) if weights else None, sources.description, **facts)
