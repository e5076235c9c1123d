"""Real weights, real installs, and the oldest supported transformers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from specalign import SpeculativeDecoder
from specalign.data.corpus import Corpus

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
TARGET, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M"


def python(*arguments, cwd=None, path=None):
    environment = os.environ | ({"PYTHONPATH": str(path)} if path else {})
    result = subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    """Briefly trained exports, and transformers' fp32 answers to a training prompt and a new one."""
    run = tmp_path_factory.mktemp("smollm")
    small = [f"run_dir={run}", "data.max_rows=6", "generate.max_new_tokens=24", "train.num_checkpoints=1"]
    tiny.command(*small, "stage=distill", "train.max_steps=2")
    tiny.command(*small, "stage=medusa", "train.max_steps=12")
    tiny.command(*small, "stage=eagle", "train.max_steps=20")
    tiny.command(*small, "stage=eagle", "train.max_steps=20", "name=eagle1", "eagle.variant=eagle1")
    tiny.command(*small, "stage=dspark", "train.max_steps=20")
    tiny.command(*small, "stage=export")
    chat = [{"role": "user", "content": "Repeat this twice: the quick brown fox jumps over the lazy dog."}]
    new = AutoTokenizer.from_pretrained(TARGET).apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    model = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32)
    prompts = [Corpus(run / "corpus").examples("train")[0].prompt_ids, new]
    return run, [(prompt, tiny.reference_answer(model, prompt, 40)) for prompt in prompts]


@pytest.mark.parametrize(
    ("drafter", "shape"),
    [(None, None), ("lookup", 3), ("distill", 3)]
    + [(name, shape) for name in ("medusa", "eagle", "eagle1", "dspark") for shape in (3, "tree:10x3")],
)
def test_smollm2_output_equals_transformers(smollm, drafter, shape):
    run, cases = smollm
    folder = drafter if drafter in (None, "lookup") else run / "export" / drafter
    decoder = SpeculativeDecoder.from_pretrained(TARGET, folder, shape, device="cpu")
    results = [decoder.generate(prompt, 40) for prompt, _ in cases]
    assert [result.token_ids for result in results] == [expected for _, expected in cases]
    assert (max(result.accepted_length for result in results) > 1) == (drafter is not None)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_pipeline_outside_the_checkout(zoo, tmp_path, source):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        python("-m", "build", "--outdir", tmp_path / "dist", ROOT)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--target", site, requirement)
    found = python("-c", "from specalign.utils.files import bundled; print(bundled('conf'))", cwd=tmp_path, path=site)
    assert Path(found.strip()).is_relative_to(site)
    models = [f"target.model={zoo.folder('llama')}", f"draft.model={zoo.draft('llama')}"]
    small = ["data.max_rows=16", "generate.max_new_tokens=8", "train.max_steps=2", "eval.max_new_tokens=8"]
    python("-m", "specalign", "run_dir=run", *models, *small, *tiny.SHORT_AUDIT, cwd=tmp_path, path=site)
    results = json.loads((tmp_path / "run" / "report.json").read_text())["results"]
    methods = {"distill", "medusa", "eagle", "dspark"}
    assert {result["method"] for result in results} == {"plain", "lookup", *methods}
    assert {path.parent.name for path in tmp_path.glob("run/export/*/model.safetensors")} == methods


def test_the_oldest_supported_transformers(tmp_path, monkeypatch):
    # The newer huggingface-hub underneath names a pytest plugin that the older one lacks.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    python("-m", "pip", "install", "--no-deps", "--target", tmp_path, "transformers==5.17.*", "huggingface-hub<2")
    assert python("-c", "import transformers; print(transformers.__version__)", path=tmp_path).startswith("5.17.")
    files = [
        "tests/decoding/test_decoder.py",
        "tests/decoding/test_greedy_equality.py",
        "tests/drafters/test_alignment.py",
        "tests/drafters/test_exports.py",
        "tests/api/test_api.py",
    ]
    # A method's variants use transformers as the method does.
    chosen = ["-k", "not (dflash or medusa-own or eagle1)"]
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", *files, *chosen, cwd=ROOT, path=tmp_path)


def test_after_one_download_the_run_works_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    small = ["data.max_rows=4", "generate.max_new_tokens=4", "train.max_steps=1", "eval.max_new_tokens=2"]
    small += tiny.SHORT_AUDIT
    command = ["-m", "specalign", f"run_dir={tmp_path}/run", f"target.model={DRAFT}", "methods=[medusa]", *small]
    assert "It should fit" in python(*command, "stage=plan") and not list(tmp_path.rglob("*.safetensors"))
    python(*command, "stage=download")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    python(*command)
    assert (tmp_path / "run" / "export" / "medusa" / "model.safetensors").exists()


@pytest.mark.parametrize("with_adapter", [False, True], ids=["quantised", "qlora"])
def test_a_quantised_target_is_used_as_it_is(zoo, tmp_path, monkeypatch, with_adapter):
    from transformers import BitsAndBytesConfig

    # With those instructions it computes in 16 bits, and cannot pack layers this narrow.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    folder, options = tmp_path / "nf4", {"device_map": "cpu", "dtype": torch.float32}
    quantisation = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained(
        zoo.folder("qwen2"), quantization_config=quantisation, **options
    ).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, **options)
    if with_adapter:
        model, folder = tiny.make_adapter(tmp_path / "adapter", folder), tmp_path / "adapter"
    small = ["data.max_rows=8", "generate.max_new_tokens=16", "train.max_steps=30", "train.learning_rate=1e-2"]
    tiny.command(f"run_dir={tmp_path}/run", f"target.model={folder}", "stage=export", "name=eagle", *small)
    row = Corpus(tmp_path / "run" / "corpus").examples("train")[0]
    decoder = SpeculativeDecoder.from_pretrained(folder, tmp_path / "run" / "export" / "eagle", device="cpu")
    result = decoder.generate(row.prompt_ids, 16)
    assert row.prompt_ids + result.token_ids == row.input_ids and result.accepted_length > 1.2
    assert result.token_ids == tiny.reference_answer(model, row.prompt_ids, 16)
    assert any(p.dtype == torch.uint8 for p in tiny.load(folder).model.parameters())
