"""Generation through llama.cpp's server, on loopback."""

import json
import os
import shutil
import subprocess
import urllib.request

import pytest
import runs
import tiny
from safetensors.torch import load_file

from specalign import UserError
from specalign.data.corpus import Corpus

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server")]
KEY = "local-test-key"


def write_gguf(folder, path):
    """A tiny Llama in fp32."""
    import gguf

    config, tokenizer = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer.json"))
    writer, head_dim = gguf.GGUFWriter(path, "llama"), config["head_dim"]
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(head_dim)
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    vocabulary = tokenizer["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    # A random model's bytes are no UTF-8, which the server cannot return. Ċ is the newline.
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_token_list([token if token.isascii() or token == "Ċ" else f"t{vocabulary[token]}" for token in tokens])
    writer.add_token_types([gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.NORMAL] * (len(vocabulary) - 3))
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(tiny.BOS)
    writer.add_eos_token_id(tiny.EOS)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbouring channels together, and transformers the two halves of a head.
            tensor = tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def url(zoo, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("llama"), runs.free_port()
    write_gguf(zoo.folder("llama"), folder / "tiny.gguf")
    command = ["llama-server", "-m", folder / "tiny.gguf", "--host", "127.0.0.1", "--port", str(port), "--threads", "1"]
    command += ["--parallel", "2", "--ctx-size", "512", "-ctk", "f32", "-ctv", "f32", "--flash-attn", "off"]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"LLAMA_API_KEY": KEY})

    def is_ready():
        assert process.poll() is None, (folder / "log").read_text()[-3000:]
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/health")
        except OSError:
            return False

    try:
        runs.wait_for(is_ready, 60)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.kill()
        process.wait()


def test_the_servers_corpus_equals_ours_and_trains(zoo, url, tmp_path, monkeypatch):
    """The server spells many tokens differently, so no route through text could give these ids."""
    common = [f"target.model={zoo.folder('llama')}", f"data.path={tiny.write_prompts(tmp_path / 'data.jsonl')}"]
    common += ["generate.max_new_tokens=24", "stage=medusa", "train.max_steps=2"]
    served = [f"run_dir={tmp_path}/served", *common, f"generate.server.url={url}", "generate.server.concurrency=4"]
    served += ["generate.server.retries=0"]
    with pytest.raises(UserError, match="refused access"):
        tiny.command(*served)
    monkeypatch.setenv("SPECALIGN_API_KEY", KEY)
    tiny.command(*served)
    tiny.command(f"run_dir={tmp_path}/local", *common)
    theirs, ours = (Corpus(tmp_path / name / "corpus") for name in ("served", "local"))
    assert list(theirs.rows("train")) == list(ours.rows("train")) and theirs.id == ours.id
    assert runs.steps(tmp_path / "served", "medusa") == [1, 2]
