"""Fetches public data sets and models, once."""

import json
import logging
import os
import re
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from parity.console import say
from parity.errors import Unavailable, UsageError
from parity.storage import cache_folder, cached, text_digest

CODEX = "https://raw.githubusercontent.com/tsafavi/codex/3132e426c2a6b643b70bad679905a3a6270be440"
_DESCRIPTIONS = ["*.json", "*.txt", "*.model"]
_USUAL_DESCRIPTIONS = [
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "generation_config.json"),
    *("tokenizer.json", "vocab.txt", "vocab.json", "merges.txt"),
    *("spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model", "tokenizer.model"),
    "config.json",  # Last, so that a download that was cut short does not pass for a whole one.
]
_WEIGHTS = {"model.safetensors": "model*.safetensors", "pytorch_model.bin": "pytorch_model*.bin"}
"""By format, the better first: the one file, and the pattern that takes in shards too."""
_ABOUT_THE_CACHE = ("LocalEntryNotFoundError", "OfflineModeIsEnabled")
_WAITS = (1, 4)


def _causes(error: BaseException) -> list[BaseException]:
    """The Hub's client wraps a refusal or a lost connection in an error about its cache."""
    return [error, *(_causes(error.__cause__) if error.__cause__ else ())]


def _status(error: BaseException) -> int | None:
    codes = (getattr(getattr(each, "response", None), "status_code", None) for each in _causes(error))
    return next(filter(None, codes), None)


def _may_pass(error: BaseException) -> bool:
    """Whether another try is worth the wait, which it is not where there is no network."""
    stalled = any(re.search("ReadTimeout|ReadError|Protocol|Chunked", type(each).__name__) for each in _causes(error))
    return stalled or _status(error) in (429, 500, 502, 503, 504)


def _reason(error: BaseException) -> str:
    causes = _causes(error)
    if status := _status(error):
        return f"the Hub answered {status}" + (", which asks for fewer requests: log in, or wait" * (status == 429))
    cause = next((each for each in causes if type(each).__name__ not in _ABOUT_THE_CACHE), None)
    if cause is None:
        return "the Hub is switched off by HF_HUB_OFFLINE, and it is not cached"
    return (str(cause).strip().splitlines() or [type(cause).__name__])[0][:160].rstrip(".")


def _download(function: Callable[..., Any], name: str, **settings: Any) -> Path:
    for seconds in _WAITS:
        try:
            return Path(function(name, **settings))
        except Exception as error:
            if not _may_pass(error):
                raise
            say(f"Fetching {name}: {_reason(error)}. Trying again in {seconds} s.")
            time.sleep(seconds)
    return Path(function(name, **settings))


@dataclass(frozen=True)
class HubFiles:
    """What is wanted of one repository on the Hub."""

    name: str
    kind: Literal["model", "dataset"]
    patterns: list[list[str]]
    """Sets of files, of which the first that is whole will do."""
    usual_names: list[list[str]]
    """The same by the files' usual names, for a Hub that gives no listing."""
    whole: Callable[[Path], bool]

    def _by_listing(self, local: bool) -> Path | None:
        from huggingface_hub import snapshot_download

        settings = {"repo_type": self.kind, "ignore_patterns": ["onnx/*"], "local_files_only": local}
        for patterns in self.patterns:
            try:
                folder = _download(snapshot_download, self.name, allow_patterns=patterns, **settings)
            except Exception:
                if local:  # Not cached, or not these files.
                    continue
                raise
            if self.whole(folder):
                return folder
        return None

    def _ask_for(self, file: str) -> None:
        """Fetches a file if it is there, with the shards that it is the index of."""
        from huggingface_hub import hf_hub_download

        download = partial(_download, hf_hub_download, self.name, repo_type=self.kind)
        try:
            path = download(filename=file)
        except Exception as error:
            if _status(error) != 404:
                raise
            return
        if file.endswith(".index.json"):
            for shard in sorted(set(json.loads(path.read_bytes())["weight_map"].values())):
                download(filename=shard)

    def _by_name(self) -> Path | None:
        for names in self.usual_names:
            for file in names:
                self._ask_for(file)
            if folder := self._by_listing(local=True):
                return folder
        return None

    def fetch(self) -> Path:
        from huggingface_hub.utils import disable_progress_bars

        if not sys.stderr.isatty():
            disable_progress_bars()
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        if folder := self._by_listing(local=True):
            return folder
        say(f"Fetching {self.name}")
        reason = "it lacks the expected files"
        # A mirror may serve a repository's files and refuse to list them, which `snapshot_download` needs.
        for way in (partial(self._by_listing, local=False), self._by_name):
            try:
                if folder := way():
                    return folder
            except Exception as error:  # The Hub's errors have no common base across its releases.
                reason = _reason(error)
                if _status(error) is None or _may_pass(error):
                    break
        raise Unavailable(f"cannot fetch the {'data set' if self.kind == 'dataset' else 'model'} {self.name}: {reason}")


def weight_files(folder: Path) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHTS.values())), [])


def _has_weights(folder: Path) -> bool:
    """With every shard, since a download may have been cut short between two."""
    files = weight_files(folder)
    counts = {int(match[1]) for file in files if (match := re.search(r"-\d+-of-(\d+)$", file.stem))}
    return len(files) >= min(counts, default=1)


def tokenizer_files(folder: Path) -> list[Path]:
    return sorted(path for pattern in _DESCRIPTIONS for path in folder.glob(pattern) if path.is_file())


def fetch_model(name: str, weights: bool) -> Path:
    """A local folder with the model's configuration and tokenizer, and its weights if they are wanted."""

    def whole(folder: Path) -> bool:
        vocabulary = any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "vocab.*", "*.model"))
        return (folder / "config.json").is_file() and vocabulary and (not weights or _has_weights(folder))

    if os.path.isdir(name):
        if not whole(Path(name)):
            raise UsageError(
                f"--model {name} must hold config.json, a tokenizer and weights, as save_pretrained writes."
            )
        return Path(name)
    if os.path.exists(name) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UsageError(f"--model {name} is not a folder. For a checkpoint, use --load-checkpoint.")
    if not weights:
        return HubFiles(name, "model", [_DESCRIPTIONS], [_USUAL_DESCRIPTIONS], whole).fetch()
    patterns = [[*_DESCRIPTIONS, pattern] for pattern in _WEIGHTS.values()]
    names = [[file, f"{file}.index.json", *_USUAL_DESCRIPTIONS] for file in _WEIGHTS]
    return HubFiles(name, "model", patterns, names, whole).fetch()


def fetch_table(name: str, prefix: str, splits: tuple[str, ...]) -> tuple[Path, str]:
    """The folder with a data set of the Hub's, and what to call it."""

    def whole(folder: Path) -> bool:
        return all(any((folder / prefix).rglob(f"{split}*.parquet")) for split in splits)

    names = [[f"{prefix}{split}{shard}.parquet" for split in splits] for shard in ("-00000-of-00001", "")]
    return HubFiles(name, "dataset", [[f"{prefix}*.parquet"]], names, whole).fetch(), f"{name} from the Hub"


def _save_url(url: str, path: Path) -> None:
    import urllib.request

    import httpx2

    with urllib.request.urlopen(url, timeout=30, context=httpx2.create_ssl_context()) as response:
        say(f"Fetching {path.name}")
        with path.open("wb") as file:
            shutil.copyfileobj(response, file)
        if getattr(response, "length", None):  # Bytes still owed. urllib ends a short read in silence.
            raise OSError("the download was cut short")


def fetch_codex(dataset: str) -> Path:
    import http.client

    if dataset not in ("codex-s", "codex-m", "codex-l"):
        raise UsageError(f"--dataset must be codex-s, codex-m, codex-l or a folder under data/, not {dataset!r}.")
    base = os.environ.get("PARITY_CODEX_URL", CODEX).rstrip("/")
    names = [f"triples/{dataset}/{split}.txt" for split in ("train", "valid", "test")]
    names += [f"{kind}/en/{kind}.json" for kind in ("entities", "relations")]
    folder = cache_folder("downloads") / f"{dataset}-{text_digest(base)[:8]}"
    with cached(folder) as scratch:
        if scratch:
            try:
                for name in names:
                    _save_url(f"{base}/data/{name}", scratch / Path(name).name)
            except (OSError, ValueError, http.client.HTTPException) as error:
                raise Unavailable(f"cannot fetch the data set {dataset}: {_reason(error)}") from None
    return folder


def local_option(failure: str) -> str:
    """The option that gives from disk what could not be fetched."""
    return "--data with a local copy" if failure.startswith("cannot fetch the data") else "--model with a local folder"
