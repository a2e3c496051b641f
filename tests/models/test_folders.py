"""A model's folder gives the tokenizer and weights that its files describe, or is refused."""

import hashlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from megaflow.errors import UserError
from megaflow.models import tokenizer as tokenizer_module
from megaflow.models.hub import Model
from megaflow.models.spec import ModelSpec
from megaflow.models.tokenizer import load_tokenizer
from megaflow.planning.rehearsal import write_task
from megaflow.weights.export import write_companions
from tests.support.models import save_tiny_model, tiny_config

pytestmark = pytest.mark.quick

TEXT = "Yes it is in 1234,\n\n  cafe\u0301."


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def byte_level(folder, family="llama", **config):
    """Save a tokenizer that joins digits and keeps accents apart, as neither Llama's class nor Qwen's would."""
    pieces = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "12"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [("1", "2")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(pieces[:2])
    tiny_config(family).save_pretrained(folder)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return backend


def load(folder, trust=False):
    return load_tokenizer(Model.find(str(folder), needs_weights=False), "model.path", trust)


@pytest.mark.parametrize(
    ("family", "named"),
    [
        ("llama", "LlamaTokenizerFast"),
        ("mistral", "LlamaTokenizer"),
        ("qwen3", "LlamaTokenizerFast"),
        ("qwen2", "PreTrainedTokenizerFast"),
        ("qwen3", None),
        ("llama", "Qwen2Tokenizer"),
    ],
)
def test_the_tokenizer_is_that_of_its_file_whatever_class_is_named(tmp_path, family, named):
    backend = byte_level(tmp_path, family, tokenizer_class=named, eos_token="</s>")
    tokenizer = load(tmp_path)
    for same in tokenizer, pickle.loads(pickle.dumps(tokenizer)):  # reward workers get the second
        assert same.encode(TEXT) == backend.encode(TEXT).ids
        assert same.decode(same.encode(TEXT)) == TEXT
        assert same.get_vocab() == backend.get_vocab()


def test_special_tokens_that_a_config_leaves_to_its_class(tmp_path):
    backend = byte_level(tmp_path, tokenizer_class="LlamaTokenizer", bos_token=None)
    tokenizer = load(tmp_path)
    assert (tokenizer.bos_token, tokenizer.eos_token, tokenizer.unk_token) == (None, "</s>", None)
    assert len(tokenizer) == backend.get_vocab_size()


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3"])
def test_an_exported_folder_gives_transformers_the_same_tokenizer(tmp_path, family):
    backend = byte_level(tmp_path, family, tokenizer_class="LlamaTokenizerFast")
    write_companions(tmp_path / "final", Model.find(str(tmp_path), needs_weights=False), torch.float32)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "final")
    assert theirs.encode(TEXT) == backend.encode(TEXT).ids
    assert theirs.eos_token == "</s>"


def test_a_class_that_is_right_is_left_alone(tmp_path):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tiny_config("qwen3").save_pretrained(tmp_path)
    transformers.Qwen2Tokenizer({piece: index for index, piece in enumerate(alphabet)}, []).save_pretrained(tmp_path)
    before = (tmp_path / "tokenizer_config.json").read_bytes()
    tokenizer_module.correct_tokenizer_class(tmp_path)
    assert (tmp_path / "tokenizer_config.json").read_bytes() == before


@pytest.mark.parametrize(
    "changes", [{"decoder": None}, {"pre_tokenizer": {"type": "Whitespace"}}, {"normalizer": {"type": "Lowercase"}}]
)
def test_a_tokenizer_that_cannot_give_text_back_is_refused(tmp_path, changes):
    byte_level(tmp_path, tokenizer_class="PreTrainedTokenizerFast")
    edit(tmp_path / "tokenizer.json", **changes)
    with pytest.raises(UserError, match=r"model\.path: .*does not give plain text back"):
        load(tmp_path)


def test_a_missing_or_damaged_vocabulary_is_refused(tmp_path):
    byte_level(tmp_path, tokenizer_class="LlamaTokenizerFast")
    edit(tmp_path / "tokenizer.json", model={"type": "Unheard"})
    with pytest.raises(UserError, match="cannot load the tokenizer"):
        load(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(UserError, match="no vocabulary file"):
        load(tmp_path)


def test_a_vocabulary_without_tokenizer_json_is_read_by_its_class(tmp_path):
    backend = byte_level(tmp_path, tokenizer_class="GPT2Tokenizer")
    (tmp_path / "tokenizer.json").unlink()
    backend.model.save(str(tmp_path))
    assert load(tmp_path).encode(TEXT) == backend.encode(TEXT).ids


def test_toy_alphabets_load(tmp_path):
    for folder in write_task(tmp_path)["model.path"], save_tiny_model(tmp_path / "tiny", "qwen2"):
        assert (
            load(folder).encode("1+1") == tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json").encode("1+1").ids
        )


def test_a_tied_config_with_a_head_of_its_own(tmp_path):
    save_tiny_model(tmp_path, "llama", vocab_size=5000)
    tensors = load_file(tmp_path / "model.safetensors")
    head = tensors["model.embed_tokens.weight"].clone()
    for equal in head, head.bfloat16():
        save_file(tensors | {"lm_head.weight": equal}, tmp_path / "model.safetensors")
        assert Model.find(str(tmp_path)).spec.tied
    head[-1, -1] += 1
    save_file(tensors | {"lm_head.weight": head}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="stored tensors differ; set tie_word_embeddings to false"):
        Model.find(str(tmp_path))
    assert Model.find(str(tmp_path), "value")
    assert torch.equal(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight, head)
    edit(tmp_path / "config.json", tie_word_embeddings=False)
    assert not Model.find(str(tmp_path)).spec.tied


def test_one_file_of_weights_beside_older_shards(tmp_path):
    new = save_tiny_model(tmp_path / "new", "mistral")
    folder = tmp_path / "both"
    transformers.AutoModelForCausalLM.from_pretrained(new).save_pretrained(folder, max_shard_size="50KB")
    assert Model.find(str(folder))
    shutil.copy(new / "model.safetensors", folder)
    with pytest.raises(UserError, match="two sets of weights"):
        Model.find(str(folder))
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(UserError, match="two sets of weights"):
        Model.find(str(folder))


def test_weights_that_transformers_would_take_from_elsewhere(tmp_path):
    save_tiny_model(tmp_path, "llama")
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(UserError, match="has an adapter"):
        Model.find(str(tmp_path))
    edit(tmp_path / "config.json", transformers_weights="other.safetensors")
    with pytest.raises(UserError, match="transformers_weights"):
        Model.find(str(tmp_path))


@pytest.mark.parametrize(
    ("stated", "rope"),
    [
        (131072, dict(rope_type="llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0)),
        (8192, dict(rope_type="yarn", factor=16.0)),
    ],
)
def test_the_context(stated, rope):
    rope = rope | dict(rope_theta=500000.0, original_max_position_embeddings=8192)
    assert ModelSpec.of(tiny_config("llama", max_position_embeddings=stated, rope_parameters=rope)).max_length == 131072


@pytest.fixture
def hub(tmp_path):
    """Serve one folder as acme/tiny, on the loopback interface."""
    folder = tmp_path / "served"
    commit = "a" * 40

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.split("?")[0]
            files = sorted(folder.iterdir())
            if "/resolve/" in path:
                body = (folder / path.rpartition("/")[2]).read_bytes()
            elif "/tree/" in path:
                entries = [
                    dict(type="file", path=f.name, size=f.stat().st_size, oid=oid(f.read_bytes())) for f in files
                ]
                body = json.dumps(entries).encode()
            else:
                body = json.dumps(dict(id="acme/tiny", sha=commit, siblings=[dict(rfilename=f.name) for f in files]))
                body = body.encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", oid(body))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def do_HEAD(self):
            self.do_GET()

    def oid(content):
        return hashlib.sha1(content).hexdigest()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_tokenizers_code_is_fetched_only_when_it_is_trusted(hub, tmp_path):
    folder, address = hub
    byte_level(folder, tokenizer_class="Own", auto_map={"AutoTokenizer": [None, "tokenization_own.Own"]})
    (folder / "base.py").write_text("from transformers import PreTrainedTokenizerFast as Base\n")
    (folder / "tokenization_own.py").write_text("from .base import Base\n\nclass Own(Base):\n    pass\n")
    code = """
from megaflow.models.hub import Model
from megaflow.models.tokenizer import load_tokenizer
model = Model.find("acme/tiny", needs_weights=False)
for trust in False, True:
    print(type(load_tokenizer(model, "model.path", trust)).__name__, any(model.folder.glob("*.py")))
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= dict(HF_HOME=str(tmp_path / "home"), HF_ENDPOINT=address, NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.splitlines() == ["TokenizersBackend False", "Own True"]


def test_a_cached_config_without_weights_says_to_download_them(tiny, tmp_path, monkeypatch):
    """`plan` on a login node fetches only the config, and the job's nodes may have no network."""
    commit = "0" * 40
    repository = tmp_path / "models--someone--tiny"
    shutil.copytree(tiny(), repository / "snapshots" / commit, ignore=shutil.ignore_patterns("*.safetensors"))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert not Model.find("someone/tiny", needs_weights=False).has_weights
    with pytest.raises(UserError, match="hf download someone/tiny"):
        Model.find("someone/tiny")
