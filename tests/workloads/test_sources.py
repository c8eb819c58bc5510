"""Fetching from a mirror of the Hub that serves files, and answers 404 to everything else."""

import hashlib
import http.server
import json
import threading
from pathlib import Path

import pytest
from conftest import recipe_options
from huggingface_hub import constants

from parity.errors import Unavailable
from parity.workload_command import Training
from parity.workloads.text.sources import fetch_model, fetch_table

DESCRIPTIONS = dict.fromkeys(("config.json", "tokenizer_config.json", "vocab.txt"), "{}")
SHARDS = {f"model-0000{number}-of-00002.safetensors": f"shard {number}" for number in (1, 2)}
INDEX = {"model.safetensors.index.json": json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))})}


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    """The files that it serves, by name, for any repository."""
    files = {}

    class Mirror(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            content = files.get(self.path.partition("/resolve/")[2].partition("/")[2], "").encode()
            self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", len(content))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        # The client has read its variables on import.
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        yield files
        server.shutdown()


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("weights", [{"model.safetensors": "safe"}, {"pytorch_model.bin": "pickled"}, INDEX | SHARDS])
def test_a_model_is_asked_for_by_name_in_one_format_and_once(mirror, weights):
    mirror |= DESCRIPTIONS | {"pytorch_model.bin": "pickled"} | weights
    assert contents(fetch_model("some/model", weights=False)) == DESCRIPTIONS
    folder = fetch_model("some/model", weights=True)
    assert contents(folder) == DESCRIPTIONS | weights
    mirror.clear()
    assert fetch_model("some/model", weights=True) == folder


def test_a_download_that_lacks_a_shard_is_taken_up_again(mirror):
    mirror |= DESCRIPTIONS | INDEX | dict([min(SHARDS.items())])
    fetch_model("some/model", weights=False)
    with pytest.raises(Unavailable, match="404"):
        fetch_model("some/model", weights=True)
    mirror |= SHARDS
    assert contents(fetch_model("some/model", weights=True)) == mirror


@pytest.mark.parametrize("ending", ["-00000-of-00001.parquet", ".parquet"])
def test_a_data_set_is_asked_for_by_name(mirror, ending):
    mirror |= {f"mrpc/{split}{ending}": split for split in ("train", "validation")}
    assert contents(fetch_table("some/table", "mrpc/", ("train", "validation"))[0]) == mirror


def test_the_note_offers_the_option_for_what_is_missing(mirror):
    Path("pairs.csv").write_text("sentence1,sentence2,label\n" + "a film,a plot,1\n" * 12)
    [note] = Training.prepare("mrpc", recipe_options()).notes
    assert note.endswith("the data set nyu-mll/glue: the Hub answered 404. Give --data with a local copy.")
    [note] = Training.prepare("mrpc", recipe_options(data=Path("pairs.csv"))).notes
    assert note.endswith("L-2_H-128_A-2: the Hub answered 404. Give --model with a local folder.")
