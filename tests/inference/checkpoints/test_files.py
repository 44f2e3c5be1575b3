"""Names, and the hub: a stand-in on the loopback interface, with a cache of its own."""

import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from checkpoints import (
    SMOL,
    against_transformers,
    edit,
    logits_of,
    prompt_of,
    relative_error,
    write_checkpoint,
)
from commands import run_in_process
from huggingface_hub import constants, hf_api, snapshot_download

from graphfence import LLM, InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.weights import find_weights

PROMPT = prompt_of(9)


def commit_of(text):
    return hashlib.sha1(str(text).encode()).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """Serves the folders ROOT/NAME/REVISION as `maker/NAME`."""

    def do_GET(self):
        name, *rest = self.path.split("?")[0].partition("/maker/")[2].split("/")
        wanted, file = rest[1] if rest else "main", "/".join(rest[2:])
        if not (repository := self.server.root / name).exists():
            gated = name == "gated"
            return self.answer(
                403 if gated else 404, error="GatedRepo" if gated else "RepoNotFound"
            )
        found = [each for each in repository.iterdir() if wanted in (each.name, commit_of(each))]
        if not found:
            return self.answer(404, error="RevisionNotFound")
        folder, commit = found[0], commit_of(found[0])
        if "/tree/" in self.path:
            paths = [str(path.relative_to(folder)) for path in folder.rglob("*.*")]
            tree = [{"type": "file", "path": p, "size": 1, "oid": commit_of(p)} for p in paths]
            return self.answer(200, json.dumps(tree).encode())
        if self.path.startswith("/api/"):
            return self.answer(200, json.dumps({"id": f"maker/{name}", "sha": commit}).encode())
        if not (folder / file).exists():
            return self.answer(404, error="EntryNotFound", commit=commit)
        return self.answer(200, (folder / file).read_bytes(), commit=commit)

    do_HEAD = do_GET

    def answer(self, status, body=b"", error="", commit=""):
        self.send_response(status)
        headers = {"X-Error-Code": error, "X-Repo-Commit": commit, "ETag": commit_of(body)}
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def use_hub(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The folder that is served."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root = tmp_path / "hub"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        use_hub(monkeypatch, server.server_port)
        yield server.root
        server.shutdown()


def assert_is(peer, model, **options):
    with LLM(model, device="cpu", **options) as llm:
        assert relative_error(llm.logits(PROMPT), logits_of(peer, PROMPT)) < 1e-4


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("maker/gated", "is gated: accept its terms"),
        ("maker/missing", "the hub answered 404"),
        ("./no/such/folder", "is not a folder, a hub id or random:NAME"),
        ("random:huge", "use random:micro"),
        (__file__, "is a file: give the folder"),
    ],
)
def test_a_model_that_cannot_be_had(model, words, hub):
    with pytest.raises(InputError, match=words):
        LLM(model)


@pytest.mark.parametrize(
    "name",
    ["~nobody-at-all/model", "", "a\0b", "a\nb", "\udcff", "x" * 5000, "random:" + "x" * 5000],
    ids=lambda name: ascii(name[:9]),
)
@pytest.mark.parametrize(
    "command", [["generate", "--prompt=a"], ["parity"], ["bench"], ["check", "--model"]], ids=str
)
def test_a_name_that_is_no_name_gets_one_short_line(command, name, hub, capsys):
    assert run_in_process(*command, name) == 2
    error = capsys.readouterr().err
    assert error.startswith("error: ") and error.count("\n") == 1 and len(error) < 500


@pytest.mark.parametrize(
    "name", ["config", "generation_config", "model.safetensors.index", "adapter_config"]
)
def test_json_that_is_nested_without_end(name, tmp_path):
    write_checkpoint(tmp_path, "llama", shard_size="100KB")
    (tmp_path / f"{name}.json").write_text('{"a":' + "[" * 200_000 + "]" * 200_000 + "}")
    with pytest.raises(InputError, match=f"{name}.json is not readable JSON"):
        LLM(tmp_path, device="cpu")


@pytest.mark.parametrize("depth", [300, 600, 900])
@pytest.mark.parametrize("field", ["hidden_size", "rope_parameters", "architectures", "model_type"])
def test_json_that_python_reads_but_cannot_copy_or_show(field, depth, tmp_path):
    write_checkpoint(tmp_path, "llama")
    text = (tmp_path / "config.json").read_text().rstrip("}\n")
    (tmp_path / "config.json").write_text(f'{text}, "{field}": {"[" * depth + "]" * depth}}}')
    with pytest.raises(InputError, match=r"^.{1,500}$"):
        LLM(tmp_path, device="cpu")


def test_a_revision_online_and_offline(hub, monkeypatch):
    newest = write_checkpoint(hub / "model" / "main", "llama")
    older = write_checkpoint(hub / "model" / "v1", "qwen3", shard_size="100KB")
    with pytest.raises(InputError, match="there is no maker/model at revision 'v2'"):
        LLM("maker/model", revision="v2")
    with pytest.raises(InputError, match="is a folder, which has no revisions"):
        LLM(hub / "model" / "main", revision="v1")
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert_is(newest, "maker/model")
        assert_is(older, "maker/model", revision="v1")
        assert_is(older, "maker/model", revision=commit_of(hub / "model" / "v1"))
        assert against_transformers("maker/model", revision="v1").verdict == "agree"


@pytest.mark.parametrize("pinned", [False, True])
def test_offline_a_cache_needs_only_what_transformers_fetched(pinned, hub, monkeypatch):
    from transformers import AutoModelForCausalLM

    folder = hub / "model" / "main"
    peer = write_checkpoint(folder, "llama", shard_size="100KB")
    (folder / "original").mkdir()
    for name in ("original/params.json", "special_tokens_map.json"):
        (folder / name).write_text("{}")
    AutoModelForCausalLM.from_pretrained("maker/model")
    assert list(hub.parent.glob("cache/*/trees/*")), "the cache knows which files it lacks"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_is(peer, "maker/model", **({"revision": commit_of(folder)} if pinned else {}))


def test_offline_an_adapter_that_was_never_fetched_is_not_passed_over(hub, monkeypatch):
    write_checkpoint(folder := hub / "model" / "main", "llama")
    (folder / "adapter_config.json").write_text("{}")
    snapshot_download("maker/model", ignore_patterns=["adapter*"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"adapter_config\.json is not in the cache"):
        LLM("maker/model", device="cpu")


def test_an_adapter_on_the_hub_names_its_base_and_its_revision(hub):
    from peft import LoraConfig, get_peft_model

    write_checkpoint(hub / "model" / "main", "qwen3")
    base = write_checkpoint(hub / "model" / "v1", "llama")
    peer = get_peft_model(base, LoraConfig(init_lora_weights=False)).eval()
    peer.save_pretrained(folder := hub / "lora" / "tuned", save_embedding_layers=False)
    edit(folder / "adapter_config.json", base_model_name_or_path="maker/model", revision="v1")
    shutil.copytree(folder, hub / "lora" / "main")
    # Repositories often hold the merged model too, which must not get the adapter twice.
    peer.merge_and_unload().save_pretrained(folder)
    for model, options in [
        ("maker/lora", {"revision": "tuned"}),
        ("maker/model", {"revision": "v1", "adapter": "maker/lora"}),
    ]:
        assert_is(base, model, **options)
        assert against_transformers(model, **options).verdict == "agree"


def test_with_no_network_a_cached_model_opens_and_another_is_refused(monkeypatch):
    online = find_weights(open_checkpoint(SMOL))
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        use_hub(monkeypatch, not_listening.getsockname()[1])
        assert find_weights(open_checkpoint(SMOL)) == online
        with pytest.raises(InputError, match="not in the cache"):
            LLM("maker/model")
