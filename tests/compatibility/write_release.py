"""Writes the folder that a release leaves behind, for `test_released_files.py`.

Run it once for each release, with that release's checkout on PYTHONPATH. It never runs again for an older one.

    PYTHONPATH=CHECKOUT python tests/compatibility/write_release.py tests/compatibility/released/COMMIT

It uses only the command line and the public API. The models are tiny and random, and stand in a Hub cache, so that
the manifests name Hub ids and the folder can be opened anywhere.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

WORK = Path("/tmp/specalign-release")
TARGET = "example/target"
DRAFT = "example/draft"
METHODS = ["distill", "dspark", "eagle", "medusa"]
CHAT_TEMPLATE = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>{% endif %}"

# A run does not remember these, so every command repeats them.
SETTINGS = [
    "tracker=none",
    "target.device=cpu",
    "train.precision=fp32",
    "train.max_steps=30",
    "train.num_checkpoints=1",
    "distill.rank=2",
    "distill.learning_rate=1e-4",
    "medusa.num_heads=3",
    "medusa.learning_rate=2e-2",
    "eagle.learning_rate=2e-2",
    "eagle.vocab_size=100",
    "dspark.learning_rate=2e-2",
    "dspark.num_layers=1",
    "dspark.markov_rank=4",
    "eval.max_new_tokens=12",
    "eval.selection_rows=1",
    "eval.audit_prompts=1",
    "eval.audit_tokens=16",
    "eval.shapes=['tree:7x3']",
]
UNFINISHED = ["stage=eagle", "name=unfinished", "train.max_steps=4", "train.save_every=2", "eagle.learning_rate=1e-3"]
PROMPT = "Question 100"

ADAPTIVE_METHODS = ["dspark", "eagle", "medusa"]  # a draft model's timing file is named after its path


def decode():
    """Prints each export's answers as JSON, and writes its timing files."""
    from specalign import SpeculativeDecoder

    # Timing files are named after the machine and the library versions, so those are pinned.
    ours = [module for name, module in sys.modules.items() if name.startswith("specalign.")]
    for module in ours:
        if hasattr(module, "describe_hardware"):
            module.describe_hardware = lambda device: "any hardware"
            module.describe_software = lambda: "any software"
    for method in ADAPTIVE_METHODS:
        export = f"run/export/{method}"
        SpeculativeDecoder.from_pretrained(TARGET, export, device="cpu", linear_kernel="stock", layer_kernel="stock")

    answers = {}
    for method in METHODS:
        decoder = SpeculativeDecoder.from_pretrained(TARGET, f"run/export/{method}", 3, device="cpu")
        greedy = decoder.generate(PROMPT, 24)
        sampled = decoder.generate(PROMPT, 12, temperature=1.0, seed=7)
        answers[method] = {
            "token_ids": greedy.token_ids,
            "accepted_length": greedy.accepted_length,
            "sampled": sampled.token_ids,
        }
    print(json.dumps(answers))


def snapshot_folder(hub_cache, name):
    repository = hub_cache / f"models--{name.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text("0" * 40)
    return repository / "snapshots" / ("0" * 40)


def write_models(hub_cache):
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(symbols),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=4,
        num_attention_heads=1,
        max_position_embeddings=128,
        initializer_range=0.2,
        bos_token_id=0,
        eos_token_id=1,
    )
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    model.model.norm.weight += 3  # a drafter cannot learn a flat distribution

    for name in (TARGET, DRAFT):
        folder = snapshot_folder(hub_cache, name)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        # The draft is the target with some noise.
        for parameter in model.parameters():
            parameter += 0.01 * torch.randn_like(parameter)


def python(*arguments):
    environment = os.environ | {"HF_HUB_CACHE": str(WORK / "hub"), "HF_HUB_OFFLINE": "1", "SPECALIGN_COSTS": "timings"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=WORK, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def specalign(*settings):
    by_key = {setting.partition("=")[0]: setting for setting in (*SETTINGS, *settings)}
    python("-m", "specalign", *by_key.values())


def main(destination):
    shutil.rmtree(WORK, ignore_errors=True)
    write_models(WORK / "hub")
    (WORK / "prompts.txt").write_text("".join(f"Question {index}\n" for index in range(12)))
    inputs = [f"target.model={TARGET}", f"draft.model={DRAFT}", "data.path=prompts.txt", "generate.max_new_tokens=12"]
    specalign("run_dir=run", *inputs, "corpus.feature_cache_gb=2e-5")

    # A training that stopped after step 2. The step that it went on to write is kept apart, for comparison.
    specalign("run_dir=run", *UNFINISHED)
    (WORK / "expected").mkdir()
    last_step = WORK / "run" / "checkpoints" / "unfinished" / "step-4"
    (last_step / "model.safetensors").rename(WORK / "expected" / "resumed.safetensors")
    shutil.rmtree(last_step)

    # A `generate` that stopped after its last answer, and before it wrote the corpus.
    stop_at_the_end = (
        "import os, pyarrow.parquet, runpy; pyarrow.parquet.write_table = lambda *_, **__: os._exit(0); "
        "runpy.run_module('specalign', run_name='__main__')"
    )
    stopped = ["run_dir=stopped", "stage=generate", "tracker=none", "corpus.feature_cache_gb=0"]
    python("-c", stop_at_the_end, *stopped, *inputs)

    (WORK / "expected" / "answers.json").write_text(python(Path(__file__).resolve(), "--decode"))
    (WORK / "expected" / "settings.json").write_text(json.dumps({"all": SETTINGS, "unfinished": UNFINISHED}, indent=2))
    (WORK / "expected" / "config.yaml").write_text(python("-m", "specalign", "--cfg", "job"))
    shutil.copytree(WORK, destination, ignore=shutil.ignore_patterns(".locks", "*.lock"))


if __name__ == "__main__":
    if sys.argv[1] == "--decode":
        decode()
    else:
        main(Path(sys.argv[1]))
