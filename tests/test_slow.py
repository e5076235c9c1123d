"""Runs specalign with real weights, from real installs, and with the oldest supported transformers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import runs
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from specalign import SpeculativeDecoder
from specalign.data.corpus import Corpus

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
SMOLLM_INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_135M = "HuggingFaceTB/SmolLM2-135M"


def python(*arguments, cwd=None, pythonpath=None):
    """Runs Python in a new process, asserts that it succeeds, and returns its stdout."""
    environment = dict(os.environ)
    if pythonpath:
        environment["PYTHONPATH"] = str(pythonpath)

    result = subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    """Briefly trains and exports every drafter for SmolLM2.

    Returns the run folder, two prompts (one from training and one new), and transformers' fp32 answers to them.
    """
    run = tmp_path_factory.mktemp("smollm")
    common = [f"run_dir={run}", "data.max_rows=6", "generate.max_new_tokens=24", "train.num_checkpoints=1"]
    common += [f"target.model={SMOLLM_INSTRUCT}", "preset=quickstart"]
    tiny.command(*common, "stage=distill", "train.max_steps=2")
    tiny.command(*common, "stage=medusa", "train.max_steps=12")
    tiny.command(*common, "stage=eagle", "train.max_steps=20")
    tiny.command(*common, "stage=eagle", "train.max_steps=20", "name=eagle1", "eagle.variant=eagle1")
    tiny.command(*common, "stage=dspark", "train.max_steps=20")
    tiny.command(*common, "stage=export")

    chat = [{"role": "user", "content": "Repeat this twice: the quick brown fox jumps over the lazy dog."}]
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM_INSTRUCT)
    new_prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    training_prompt = Corpus(run / "corpus").examples("train")[0].prompt_ids
    prompts = [training_prompt, new_prompt]

    model = AutoModelForCausalLM.from_pretrained(SMOLLM_INSTRUCT, dtype=torch.float32)
    answers = [tiny.reference_answer(model, prompt, length=40) for prompt in prompts]
    return run, prompts, answers


@pytest.mark.parametrize(
    ("drafter", "shape"),
    [(None, None), ("lookup", 3), ("distill", 3)]
    + [(name, shape) for name in ("medusa", "eagle", "eagle1", "dspark") for shape in (3, "tree:10x3")],
)
def test_smollm2_output_equals_transformers(smollm, drafter, shape):
    run, prompts, expected_answers = smollm
    location = drafter if drafter in (None, "lookup") else run / "export" / drafter
    decoder = SpeculativeDecoder.from_pretrained(SMOLLM_INSTRUCT, drafter=location, draft_shape=shape, device="cpu")

    results = [decoder.generate(prompt, max_new_tokens=40) for prompt in prompts]
    assert [result.token_ids for result in results] == expected_answers
    accepted_a_draft = max(result.accepted_length for result in results) > 1
    assert accepted_a_draft == (drafter is not None)


@pytest.mark.sample(1)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_pipeline_outside_the_checkout(zoo, tmp_path, source):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        python("-m", "build", "--outdir", tmp_path / "dist", ROOT)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--target", site, requirement)

    code = "from specalign.utils.paths import bundled; print(bundled('conf'))"
    conf_folder = python("-c", code, cwd=tmp_path, pythonpath=site).strip()
    assert Path(conf_folder).is_relative_to(site)

    settings = [
        "run_dir=run",
        f"target.model={zoo.folder('llama')}",
        f"draft.model={zoo.draft('llama')}",
        "data.max_rows=16",
        "generate.max_new_tokens=8",
        "train.max_steps=2",
        "eval.max_new_tokens=8",
        *tiny.SHORT_AUDIT,
    ]
    python("-m", "specalign", *settings, cwd=tmp_path, pythonpath=site)

    results = runs.report(tmp_path / "run")["results"]
    methods = {"distill", "medusa", "eagle", "dspark"}
    assert {result["method"] for result in results} == {"plain", "lookup", *methods}
    assert {path.parent.name for path in tmp_path.glob("run/export/*/model.safetensors")} == methods


def test_the_oldest_supported_transformers(tmp_path, monkeypatch):
    # The environment's huggingface-hub registers a pytest plugin, which the older one installed here lacks.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    python("-m", "pip", "install", "--no-deps", "--target", tmp_path, "transformers==5.17.*", "huggingface-hub<2")
    version = python("-c", "import transformers; print(transformers.__version__)", pythonpath=tmp_path)
    assert version.startswith("5.17.")

    files = [
        "tests/decoding/test_decoder.py",
        "tests/decoding/test_greedy_equality.py",
        "tests/drafters/test_alignment.py",
        "tests/drafters/test_exports.py",
        "tests/api/test_api.py",
        "tests/target/test_layerless.py",
    ]
    # A method's variants make the same calls to transformers as the method does.
    skip_variants = ["-k", "not (dflash or medusa-own or eagle1)"]
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", *files, *skip_variants, cwd=ROOT, pythonpath=tmp_path)


def test_after_one_download_the_run_works_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    settings = [
        f"run_dir={tmp_path}/run",
        f"target.model={SMOLLM_135M}",
        "methods=[medusa]",
        "data.max_rows=4",
        "generate.max_new_tokens=4",
        "train.max_steps=1",
        "eval.max_new_tokens=2",
        *tiny.SHORT_AUDIT,
    ]
    command = ["-m", "specalign", *settings]

    # Without trials, planning downloads no weights.
    assert "It should fit" in python(*command, "stage=plan", "plan.measure=false")
    assert not list(tmp_path.rglob("*.safetensors"))

    python(*command, "stage=download")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    python(*command)
    assert (tmp_path / "run" / "export" / "medusa" / "model.safetensors").exists()


@pytest.mark.parametrize("with_adapter", [False, True], ids=["quantised", "qlora"])
def test_a_quantised_target_is_used_as_it_is(zoo, tmp_path, monkeypatch, with_adapter):
    from transformers import BitsAndBytesConfig

    # On a CPU with AVX-512 BF16, bitsandbytes computes in 16 bits, and cannot pack layers as narrow as these.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)

    target = tmp_path / "nf4"
    load_options = {"device_map": "cpu", "dtype": torch.float32}
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantised = AutoModelForCausalLM.from_pretrained(zoo.folder("qwen2"), quantization_config=nf4, **load_options)
    quantised.save_pretrained(target)
    tiny.make_tokenizer().save_pretrained(target)

    reference = AutoModelForCausalLM.from_pretrained(target, **load_options)
    if with_adapter:
        reference = tiny.make_adapter(tmp_path / "adapter", base=target)
        target = tmp_path / "adapter"

    run = tmp_path / "run"
    small = ["data.max_rows=8", "generate.max_new_tokens=16", "train.max_steps=30", "train.learning_rate=1e-2"]
    tiny.command(f"run_dir={run}", f"target.model={target}", "stage=export", "name=eagle", *small)

    example = Corpus(run / "corpus").examples("train")[0]
    decoder = SpeculativeDecoder.from_pretrained(target, drafter=run / "export" / "eagle", device="cpu")
    result = decoder.generate(example.prompt_ids, max_new_tokens=16)
    assert example.prompt_ids + result.token_ids == example.input_ids
    assert result.accepted_length > 1.2
    assert result.token_ids == tiny.reference_answer(reference, example.prompt_ids, length=16)
    assert any(parameter.dtype == torch.uint8 for parameter in tiny.load(target).model.parameters())
