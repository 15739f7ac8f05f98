"""Checkpoints on the hub, through the real client and a small hub on the loopback interface."""

import hashlib
import http.server
import json
import re
import threading
import time

import numpy as np
import pytest
from huggingface_hub import constants, hf_api
from safetensors.numpy import save
from support import tiny_gguf
from support.tiny_text import EOS, write_byte_level_tokenizer, write_model

from specjax import constraints, models, text
from specjax._checkpoint.files import Checkpoint

NAME = "someone/model"
FIRST, SECOND = "1" * 40, "2" * 40
WEIGHTS = save({"a": np.arange(3, dtype=np.float32)})


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        path = self.path.partition("?")[0]
        listing = re.fullmatch(rf"/api/models/{NAME}(?:/revision/(\w+))?", path)
        download = re.fullmatch(rf"/{NAME}/resolve/(\w+)/(.+)", path)
        if not (listing or download):
            return self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        revision = (listing or download)[1]
        commit = hub.main if revision in (None, "main") else hub.tags.get(revision, revision)
        if commit not in hub.commits:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if listing:
            siblings = [{"rfilename": filename} for filename in files]
            body = json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode()
            return self.answer(200, body, {})
        if hub.gated:
            return self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        if download[2] not in files:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = files[download[2]]
        self.answer(200, body, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for header, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(header, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {FIRST: {"config.json": b'{"a": 1}', "model.safetensors": WEIGHTS}}
        self.main = FIRST
        self.tags = {}
        self.gated = False
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub()
    url = f"http://127.0.0.1:{hub.server_port}"
    # The client read its environment variables when it was imported.
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield hub
    hub.stop()


def load(checkpoint):
    assert checkpoint.json("config.json") == {"a": 1}
    assert checkpoint.json("generation_config.json") is None
    assert checkpoint.tensor("a", (3,)).tolist() == [0, 1, 2]


def test_weights_are_downloaded_with_the_first_tensor(hub):
    checkpoint = Checkpoint(NAME)
    checkpoint.json("config.json")
    assert not any("safetensors" in path for path in hub.requests)
    load(checkpoint)


@pytest.mark.parametrize("sharded", [False, True])
def test_downloaded_model_makes_no_request(hub, sharded):
    if sharded:
        files = hub.commits[FIRST]
        files["one.safetensors"] = files.pop("model.safetensors")
        files["model.safetensors.index.json"] = b'{"weight_map": {"a": "one.safetensors"}}'
    load(Checkpoint(NAME))
    hub.requests.clear()
    load(Checkpoint(NAME))
    assert hub.requests == []


def test_listing_left_by_the_client_saves_the_request(hub, tmp_path):
    Checkpoint(NAME).file("config.json")
    trees = tmp_path / "models--someone--model/trees"
    trees.mkdir(exist_ok=True)
    listing = {"format_version": 1, "files": {"config.json": {"size": 8, "blob_id": "0" * 40}}}
    (trees / f"{FIRST}.json").write_text(json.dumps(listing))
    hub.requests.clear()
    assert Checkpoint(NAME).file("chat_template.jinja") is None
    assert hub.requests == []


def test_files_come_from_one_commit_when_the_branch_moves(hub):
    checkpoint = Checkpoint(NAME)
    checkpoint.json("config.json")
    hub.commits[SECOND] = {"generation_config.json": b"{}", "model.safetensors": b"other"}
    hub.main = SECOND
    load(checkpoint)
    load(Checkpoint(NAME))


def test_model_that_another_program_downloaded_loads_offline(hub):
    for filename in hub.commits[FIRST]:
        Checkpoint(NAME).file(filename)
    hub.stop()
    load(Checkpoint(NAME))


def test_partly_downloaded_model_offline(hub):
    Checkpoint(NAME).file("config.json")
    hub.stop()
    with pytest.raises(ConnectionError, match=r"only partly downloaded.*cannot be reached"):
        Checkpoint(NAME).tensor("a", (3,))


def test_name_that_the_client_refuses(hub):
    with pytest.raises(OSError, match=r"^'a--b' is neither a folder nor a downloaded model"):
        Checkpoint("a--b").json("config.json")


def test_unknown_model(hub):
    with pytest.raises(FileNotFoundError, match=r"^'no/such' is neither a folder nor a model.*$"):
        Checkpoint("no/such").json("config.json")


def test_gated_model(hub):
    hub.gated = True
    with pytest.raises(PermissionError, match="is gated"):
        Checkpoint(NAME).json("config.json")


def test_no_network_fails_without_retrying(hub):
    hub.stop()
    start = time.monotonic()
    with pytest.raises(ConnectionError, match=r"^'someone/model' .* cannot be reached \(.*\)$"):
        Checkpoint(NAME).json("config.json")
    assert time.monotonic() - start < 10


def test_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConnectionError, match="HF_HUB_OFFLINE is set"):
        Checkpoint(NAME).json("config.json")
    assert hub.requests == []


@pytest.fixture
def gguf_hub(hub, tmp_path_factory):
    """Each file's context length tells it from the others."""
    folder = tmp_path_factory.mktemp("repository")
    (folder / "big").mkdir()
    names = "m-Q4_K_M", "m.f16", "m-bf16", "mmproj-m-f16", "big/m-Q8_0", "m-Q5_0", "m-imatrix-Q5_0"
    for i, name in enumerate(names):
        model = tiny_gguf.llama(2, 2, lambda *_: np.ones((2, 2), np.float32), context=i)
        tiny_gguf.write(folder / f"{name}.gguf", *model, split_max_tensors=6 * ("big" in name))
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.gguf")}
    hub.commits[FIRST] = files
    return hub


@pytest.mark.parametrize(
    ("tag", "context", "parts"),
    [("Q4_K_M", 0, 1), ("F16", 1, 1), ("q8_0", 4, 2), ("m-imatrix-Q5_0.gguf", 6, 1)],
)
def test_a_gguf_file_is_downloaded_alone_and_once(gguf_hub, tag, context, parts):
    checkpoint = Checkpoint(f"{NAME}:{tag}")
    assert checkpoint.config()["max_position_embeddings"] == context
    assert len(checkpoint.gguf.tensors) == 12
    assert len({path.rpartition("/")[2] for path in gguf_hub.requests if "gguf" in path}) == parts
    gguf_hub.requests.clear()
    assert Checkpoint(f"{NAME}:{tag}").gguf.path == checkpoint.gguf.path
    assert gguf_hub.requests == []


def test_a_second_gguf_file_of_a_repository(gguf_hub):
    for tag, context in ("Q4_K_M", 0), ("BF16", 2):
        assert Checkpoint(f"{NAME}:{tag}").config()["max_position_embeddings"] == context
    gguf_hub.stop()
    with pytest.raises(ConnectionError, match="cannot be reached"):
        Checkpoint(f"{NAME}:Q8_0")


def test_a_tag_must_name_one_gguf_file(gguf_hub):
    with pytest.raises(FileNotFoundError, match=r":Q2_K: the repository has big/.*, m-Q4_K_M"):
        Checkpoint(f"{NAME}:Q2_K")
    with pytest.raises(ValueError, match=r"could be m-Q5_0\.gguf or m-imatrix-Q5_0\.gguf"):
        Checkpoint(f"{NAME}:Q5_0")
    with pytest.raises(FileNotFoundError, match="a name like org/repo:Q4_K_M"):
        Checkpoint(NAME).config()


def publish_model(hub, folder, **config):
    """Puts a whole model under the tag "v2". The main branch stays at something else."""
    folder.mkdir()
    write_byte_level_tokenizer(folder)
    write_model(folder)
    (folder / "generation_config.json").write_text(json.dumps(config))
    hub.commits[SECOND] = {path.name: path.read_bytes() for path in folder.iterdir()}
    hub.tags["v2"] = SECOND


@pytest.mark.parametrize("revision", ["v2", SECOND])
def test_a_revision_is_loaded_and_then_needs_no_hub(hub, tmp_path, revision):
    publish_model(hub, tmp_path / "own", eos_token_id=5, repetition_penalty=2)
    for _ in range(2):
        hub.requests.clear()
        assert models.from_pretrained(NAME, revision=revision).eos_token_ids == (5,)
        assert models.recommended_sampling(NAME, revision=revision).repetition_penalty == 2
        assert text.Tokenizer(NAME, revision=revision).eos_token_ids == (EOS,)
    assert hub.requests == []
    load(Checkpoint(NAME))


@pytest.mark.thorough
def test_a_constraint_takes_a_revision(hub, tmp_path):
    publish_model(hub, tmp_path / "own")
    with pytest.raises(FileNotFoundError, match=r"no tokenizer\.json"):
        constraints.regex("a", NAME)
    assert constraints.regex("a", NAME, revision="v2").accepting.any()


def test_a_bad_revision_is_named(hub, tmp_path):
    with pytest.raises(FileNotFoundError, match="has no revision 'v9'"):
        Checkpoint(NAME, "v9").config()
    with pytest.raises(ValueError, match="a revision is for a model on the hub"):
        Checkpoint(tmp_path, "v9")


def test_a_cache_that_was_filled_by_commit_hash_loads_offline(hub):
    load(Checkpoint(NAME, FIRST))
    hub.stop()
    load(Checkpoint(NAME))
    with pytest.raises(ConnectionError, match="at revision 'v2' is neither"):
        Checkpoint(NAME, "v2").config()


def test_offline_a_file_that_may_exist_is_not_skipped_in_silence(hub, tmp_path, monkeypatch):
    publish_model(hub, tmp_path / "own", eos_token_id=5)
    for filename in ("config.json", "model.safetensors", "tokenizer.json"):
        Checkpoint(NAME, "v2").file(filename)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(UserWarning, match=r"no generation_config\.json in the cache"):
        assert models.from_pretrained(NAME, revision="v2").eos_token_ids == (EOS,)
    with pytest.raises(ConnectionError, match=r"generation_config\.json"):
        models.recommended_sampling(NAME, revision="v2")
    with pytest.warns(UserWarning, match="may have a chat template"):
        assert text.Tokenizer(NAME, revision="v2").chat_template is None
