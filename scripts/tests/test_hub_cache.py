"""Baton and `huggingface_hub` use each other's downloads from a mock hub on loopback."""

import hashlib
import io
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants, hf_hub_download, scan_cache_dir, try_to_load_from_cache
from safetensors.torch import load_file

from harness.programs import run_command, write_config

REPOSITORY = "owner/model"
COMMIT = "1" * 40
TINY = {
    "GENERAL.TOTAL_STEPS": 1,
    "GENERAL.ALLOW_CUDA": False,
    "TRAIN.BATCH_SIZE": 2,
    "TRAIN.LR": 0,
    "MODEL.TASK": "classify",
    "MODEL.IMAGE_SIZE": 32,
    "MODEL.BACKBONE.TYPE": "vit",
    "MODEL.BACKBONE.DEPTH": 1,
    "MODEL.BACKBONE.EMBED_DIM": 48,
    "DATASETS.TRAIN.SYNTH.TYPE": "Synthetic",
    "DATASETS.TRAIN.SYNTH.NUM_SAMPLES": 4,
}


@pytest.fixture
def hub_files(monkeypatch):
    """The content of each file of a mock hub, which the environment points to."""
    files = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            content = files.get(self.path.rsplit("/", 1)[1])
            self.send_response(404 if content is None else 200)
            self.send_header("X-Repo-Commit", COMMIT)
            if content is None:
                self.send_header("X-Error-Code", "EntryNotFound")
            else:
                self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header("Content-Length", str(len(content or b"")))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content or b"")

        def do_HEAD(self):
            self.do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 600)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield files
        server.shutdown()


def serialize_state(state):
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("is_sharded", [False, True])
def test_pytorch_files_load_from_the_cache_of_either_client(
    is_sharded, baton, hub_files, tmp_path, monkeypatch
):
    def train(name, *overrides):
        settings = TINY | {
            "GENERAL.RUN_NAME": name,
            "GENERAL.CHECKPOINT_DIR": tmp_path,
            "GENERAL.SUMMARY_DIR": tmp_path / "logs",
        }
        config = write_config(tmp_path / f"{name}.toml", settings)
        run_command(baton.create_command(config, *overrides))
        return load_file(tmp_path / name / "step-00000001/model.safetensors")

    state = {name: torch.randn_like(tensor) for name, tensor in train("source").items()}
    hub_files["config.json"] = b"{}"
    if is_sharded:
        weight_map = {name: f"shard-{index % 2}.bin" for index, name in enumerate(state)}
        for shard in set(weight_map.values()):
            hub_files[shard] = serialize_state(
                {name: state[name] for name in state if weight_map[name] == shard}
            )
        hub_files["pytorch_model.bin.index.json"] = json.dumps({"weight_map": weight_map}).encode()
    else:
        hub_files["pytorch_model.bin"] = serialize_state(state)
    for name in hub_files:
        options = {"endpoint": os.environ["HF_ENDPOINT"], "token": False}
        hf_hub_download(REPOSITORY, name, cache_dir=tmp_path / "python-cache", **options)

    for client, is_offline in [("python", "1"), ("baton", "0")]:
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / f"{client}-cache"))
        monkeypatch.setenv("HF_HUB_OFFLINE", is_offline)
        actual = train(client, f"MODEL.WEIGHTS=hf://{REPOSITORY}")
        torch.testing.assert_close(actual, state, rtol=0, atol=0)

    cache = tmp_path / "baton-cache"
    for name, content in hub_files.items():
        path = hf_hub_download(REPOSITORY, name, cache_dir=cache, local_files_only=True)
        assert (cache / path).read_bytes() == content
    # None would mean unknown. This is the marker of a file that the hub lacks.
    assert not isinstance(
        try_to_load_from_cache(REPOSITORY, "model.safetensors", cache), str | None
    )
    report = scan_cache_dir(cache)
    assert not report.warnings
    assert [repository.nb_files for repository in report.repos] == [len(hub_files)]
