"""Tiny random models, and drafters trained on them. Needs no Hydra or datasets, except for `command`."""

import json
import random
import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch
import yaml
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from specalign.data.batches import make_batch
from specalign.data.example import Example
from specalign.data.hidden_state_source import ModelHiddenStates
from specalign.data.prompts import open_read_log, stream_conversations
from specalign.data.settings import DatasetSpec
from specalign.decoding.plain_batch import PlainRequest, generate_plain
from specalign.decoding.policies.cost_model import CostModel, DraftCost, TargetCost
from specalign.decoding.sampling import Sampler, SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.build_context import BuildContext
from specalign.drafters.common.vocabulary import rank_tokens
from specalign.drafters.formats.manifest import CheckpointManifest, write_manifest
from specalign.drafters.formats.portable import read_portable, write_portable
from specalign.drafters.registry import get_method, settings_class
from specalign.drafters.stored import StoredDrafter
from specalign.kernels import native
from specalign.target.chat import encode_chat
from specalign.target.placement import Placement
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource
from specalign.training.checkpoints import save_checkpoint
from specalign.training.loop import Trainer
from specalign.training.schedule import Schedule
from specalign.training.settings import TrainSettings
from specalign.utils.paths import bundled

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The compiler splits wide vectors, so a CPU without AVX-512 can still test that layout. Optimising it takes minutes.
native._INSTRUCTION_SETS["wide"] = (16, "-mavx2", "-O0")
RUNNABLE = {"AVX512": ["AVX512", "AVX2"], "AVX2": ["AVX2", "wide"]}.get(torch.backends.cpu.get_cpu_capability(), [])
needs_x86 = pytest.mark.skipif(not RUNNABLE, reason="the native kernel needs AVX2")
BOS, EOS, NUM_TOKENS = 0, 2, 260
WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
# With its scaled embedding tied to its head, a random Gemma only repeats its input.
GEMMA = {"head_dim": 16, "tie_word_embeddings": False}
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "head_dim": 32},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 8},
    "gemma": GEMMA,
    "gemma2": {**GEMMA, "final_logit_softcapping": 20.0, "attn_logit_softcapping": 2.0, **WINDOWED},
    "gemma3_text": GEMMA | WINDOWED,
    "gpt2": {"n_inner": 96, "initializer_range": 0.3},
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# With no scheduled shape, whose rounds would depend on the machine's speed.
SHORT_AUDIT = ["eval.audit_tokens=16", "eval.audit_prompts=2", "eval.shapes=['tree:7x3']"]
# A tiny model's own would seldom let a draft pay.
COSTS = CostModel(TargetCost([1, 4, 64], [1, 1.1, 6]), [DraftCost(0.03, 0.03, 0.001)] * 2)
TARGETS_LAYER = {"mlp_width": 96, "grouped_attention": True}
DRAFTERS = {
    "distill": ("distill", {"learning_rate": 1e-2}),
    "medusa": ("medusa", {"learning_rate": 2e-2}),
    "medusa-own": ("medusa", {"learning_rate": 1e-2, "own_projections": True, "num_layers": 2, "vocab_size": 150}),
    "eagle3": ("eagle", {"learning_rate": 1e-2, "vocab_size": 150} | TARGETS_LAYER),
    "eagle1": ("eagle", {"learning_rate": 1e-2, "variant": "eagle1"} | TARGETS_LAYER),
    "dspark": (
        "dspark",
        {"learning_rate": 1e-2, "num_layers": 2, "markov_rank": 16, "vocab_size": 150} | TARGETS_LAYER,
    ),
    "dflash": ("dspark", {"learning_rate": 1e-2, "variant": "dflash", "block_size": 5}),
}


def make_tokenizer(template=CHATML, swap=False):
    """Bytes, three special tokens and one merge. Both it and its template add BOS."""
    symbols = ["<s>", "<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    if swap:
        symbols[40], symbols[41] = symbols[41], symbols[40]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    special = {"bos_token": "<s>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>", "unk_token": "<s>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **special, extra_special_tokens=["<|im_start|>"])
    tokenizer.chat_template = template
    return tokenizer


def make_ascii_tokenizer():
    """A random model's bytes are no UTF-8, which llama-server cannot return. Ċ is the newline, and Ġ the space."""
    tokenizer = make_tokenizer()
    layout = json.loads(tokenizer.backend_tokenizer.to_str())
    vocabulary = layout["model"]["vocab"]
    layout["model"]["vocab"] = {t if t.isascii() or t in "ĊĠ" else f"t{id_}": id_ for t, id_ in vocabulary.items()}
    backend, special = Tokenizer.from_str(json.dumps(layout)), tokenizer.special_tokens_map
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHATML, **special)


def make_model(folder, family="llama", seed=0, tokenizer=None, sharpness=3, **overrides):
    sizes = {"vocab_size": NUM_TOKENS, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
    if family not in ("gpt2", "bloom", "mpt", "opt", "gpt_neo", "gptj", "falcon", "gpt_neox", "gpt_bigcode"):
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2}
    common = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None, "initializer_range": 0.2}
    options = sizes | common | {"max_position_embeddings": 256} | FAMILIES.get(family, {}) | overrides
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **options))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Fresh norms and biases are all ones or zeros, which hides a mistake in applying them.
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
            # A drafter cannot learn the best token of a flat distribution.
            if name in ("model.norm.weight", "transformer.ln_f.weight"):
                parameter += sharpness - 1
    model.save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return folder


def make_adapter(folder, base, **lora):
    """A fine-tune with two added tokens and its own template. Returns the unmerged model, as a reference."""
    from peft import LoraConfig, get_peft_model

    tokenizer = make_tokenizer("{% for m in messages %}<|ask|>{{ m.content }}{% endfor %}<|reply|>")
    tokenizer.add_tokens(["<|ask|>", "<|reply|>"], special_tokens=True)
    torch.manual_seed(3)
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    options = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    model = get_peft_model(model, LoraConfig(**options | lora)).eval()
    model.save_pretrained(folder, save_embedding_layers=True)
    tokenizer.save_pretrained(folder)
    return model


def edit_json(path, **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value != "drop"}))


def load(folder, device="cpu", **placement):
    source = ModelSource.find(str(folder))
    return ModelRunner.load(source, Placement.choose(source, device, **placement))


def reference_answer(model, prompt, length, **options):
    ids = torch.tensor([prompt], device=model.device)
    options |= {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": EOS}
    return model.generate(input_ids=ids, max_new_tokens=length, **options)[0, len(prompt) :].tolist()


def chat_prompt(target, text):
    return encode_chat(target.source.tokenizer, [{"role": "user", "content": text}])


def random_prompts(count, seed=0, vocab=NUM_TOKENS):
    """Each ends with the last id of the vocabulary, where added tokens are."""
    rng = random.Random(seed)
    return [[*rng.choices(range(vocab), k=rng.randint(3, 12)), vocab - 1] for _ in range(count)]


def answer_batch(
    target, prompts, length, sampling=None, stops=(), aux_layer_ids=(), batch_size=8, seeds=None, **options
):
    requests = [
        PlainRequest(prompt, seed, aux_layer_ids)
        for prompt, seed in zip(prompts, seeds or range(len(prompts)), strict=True)
    ]
    answers = dict(generate_plain(target, requests, batch_size, length, sampling or SamplingParams(), stops, **options))
    return [answers[index] for index in range(len(prompts))]


def answered(target, prompts, length=24, sampling=None):
    answers = answer_batch(target, prompts, length, sampling)
    return [
        Example(index, "train", "", prompt + answer.token_ids, [0] * len(prompt) + [1] * length, "length")
        for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=True))
    ]


def defaults(path):
    return yaml.safe_load((bundled("conf") / path).read_text())


def make_trainer(drafter, target, rows, draft=None, method_options=(), start=None, **train):
    name, options = DRAFTERS[drafter]
    method = get_method(name)
    settings = settings_class(name)(**defaults(f"method/{name}.yaml") | options | dict(method_options))
    train_settings, hidden_states = TrainSettings(**defaults("train/default.yaml") | train), ModelHiddenStates(target)
    source = ModelSource.find(str(draft)) if draft else None
    if start:
        settings = replace(settings, **method.warm_start_settings(settings, start, target.source, source))
    method.prepare(settings, target.source, source)
    torch.manual_seed(0)
    ranking = rank_tokens([row.input_ids[len(row.prompt_ids) :] for row in rows], target.vocab_size)
    setup = BuildContext(
        target.head, source, ranking, lambda aux_layer_ids: make_batch(rows, aux_layer_ids, hidden_states), start
    )
    module = method.build(settings, setup)
    trainer = Trainer(method, module, target.head, hidden_states, train_settings, ranking)
    return trainer, Schedule(train_settings, settings, len(rows), 0)


def train(folder, drafter, target, rows, draft=None, steps=30, **options):
    """The trainer, and its checkpoint."""
    trainer, schedule = make_trainer(drafter, target, rows, draft, max_steps=steps, **options)
    list(trainer.steps(rows, schedule))
    manifest = CheckpointManifest(
        name=drafter,
        method=trainer.method.name,
        step=steps,
        target=target.source.identity(),
        validation=trainer.validate(rows, 3),
    )
    return trainer, save_checkpoint(folder, trainer.method, trainer.module, manifest)


def export(trainer, checkpoint, folder):
    """With every layout, but with no card and no check."""
    folder.mkdir()
    trainer.method.export(checkpoint, folder, trainer.target.source)
    trainer.method.write_layouts(folder, trainer.target.source, 3)
    write_manifest(folder, StoredDrafter.open(checkpoint).manifest)
    return folder


def with_published_features(checkpoint, folder, window=5):
    """An EAGLE-3 checkpoint as another trainer would save it, with every feature that only published drafters have."""
    config, tensors = read_portable(checkpoint)
    width = config["hidden_size"]
    torch.manual_seed(0)
    sizes = {f"fc_norm.{index}": width for index in range(config["num_aux_hidden_states"])}
    sizes |= {f"midlayer.self_attn.{part}_norm": config["head_dim"] for part in "qk"}
    tensors |= {f"{name}.weight": 1 + torch.rand(size) for name, size in sizes.items()}
    tensors["embed_tokens.weight"] = torch.randn(config["vocab_size"], width)
    config |= dict.fromkeys(["norm_before_residual", "fc_norm", "norm_output"], True)
    write_portable(folder, config | {"layer_types": ["sliding_attention"], "sliding_window": window}, tensors)
    return folder


class Forced(Sampler):
    """Records each step's logits, and drafts the true token whatever they say."""

    def draft_token(self, logits):
        self.seen.append(logits[0])
        return torch.tensor([next(self.truth)]), None


def forced_logits(*arguments):
    return forced_drafts(*arguments)[1]


@torch.no_grad()
def forced_drafts(proposer, target, ids, anchors, depth):
    """The drafts along `ids` from each of these ascending positions, and their logits [anchors, depths, vocabulary]."""
    hidden_states = {
        layer_id: states[0]
        for layer_id, states in target(torch.tensor([ids]), aux_layer_ids=proposer.aux_layer_ids).hidden_states.items()
    }
    sampler, read = Forced(SamplingParams(), target.device), anchors[0] - 1
    sampler.seen, drafts = [], []
    proposer.start(ids[: read + 1], {layer_id: states[:read] for layer_id, states in hidden_states.items()}, sampler)
    for anchor in anchors:
        sampler.truth = iter(ids[anchor + 1 :])
        fresh, read = {layer_id: states[read:anchor] for layer_id, states in hidden_states.items()}, anchor
        drafts.append(proposer.propose(ids[: anchor + 1], fresh, DraftShape.chain(depth)))
    return drafts, torch.stack(sampler.seen).unflatten(0, (len(anchors), depth))


def conversations(path, max_rows=None, **options):
    dataset_spec = path if isinstance(path, DatasetSpec) else DatasetSpec.of(str(path), max_rows, **options)
    read_log = open_read_log(dataset_spec)
    found = list(stream_conversations(dataset_spec, read_log))
    read_log.close(len(found))
    return found


def mock_hub(monkeypatch, folder, home):
    """Downloads of org/NAME come from the folder of that name. Returns the cache that they go to."""

    def download(name, revision, **patterns):
        remote = folder / name.removeprefix("org/")
        files = [path.relative_to(remote).as_posix() for path in remote.rglob("*") if path.is_file()]
        for file in filter_repo_objects(files, **patterns):
            (home / "cache" / name / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(remote / file, home / "cache" / name / file)
        return home / "cache" / name

    monkeypatch.setattr("specalign.target.hub.snapshot_download", download)
    return home / "cache"


def write_prompts(path, count=24, prefix="Question"):
    rows = [
        {"category": "ab"[index % 2], "messages": [{"role": "user", "content": f"{prefix} {index}{'?' * (index % 5)}"}]}
        for index in range(count)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def command(*overrides):
    """The command line, in this process."""
    from specalign.cli.compose import build_config
    from specalign.stages.pipeline import run_pipeline

    run_pipeline(*build_config(["tracker=none", "target.device=cpu", *SHORT_AUDIT, *overrides]))


class Zoo:
    """Builds each model and drafter once for the whole test run."""

    def __init__(self, root):
        self.root = root
        for name in ("folder", "draft", "reference", "target", "rows", "trained", "exported"):
            setattr(self, name, cache(getattr(self, name)))

    def folder(self, family):
        if family == "adapter":
            self._adapter = make_adapter(self.root / family, self.folder("llama"))
            return self.root / family
        return make_model(self.root / family, family)

    def draft(self, family):
        family = "llama" if family == "adapter" else family
        layers = {"layer_types": WINDOWED["layer_types"][:2]} if "layer_types" in FAMILIES[family] else {}
        return make_model(self.root / f"{family}-draft", family, seed=1, num_hidden_layers=2, **layers)

    def reference(self, family):
        folder = self.folder(family)
        if family == "adapter":
            return self._adapter
        return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")

    def target(self, family):
        return load(self.folder(family))

    def rows(self, family):
        return answered(self.target(family), random_prompts(4, vocab=self.target(family).vocab_size))

    def trained(self, family, drafter):
        folder = self.root / f"{family}-checkpoints"
        return train(folder, drafter, self.target(family), self.rows(family), self.draft(family))

    def exported(self):
        """A run that has exported every drafter, and its target. The draft is near the target, so it is often right."""
        run, target = self.root / "exported", make_model(self.root / "served", tokenizer=make_ascii_tokenizer())
        draft = shutil.copytree(target, self.root / "served-draft")
        tensors = load_file(draft / "model.safetensors")
        noisy = {name: tensor + 0.004 * torch.randn_like(tensor) for name, tensor in tensors.items()}
        save_file(noisy, draft / "model.safetensors", {"format": "pt"})
        common = [f"run_dir={run}", f"target.model={target}", f"draft.model={draft}", "generate.max_new_tokens=16"]
        common += [f"data.path={write_prompts(self.root / 'served.jsonl', 10)}", "train.num_checkpoints=2"]
        for name, (method, options) in DRAFTERS.items():
            options = options | ({"learning_rate": 1e-4, "epochs": 1} if method == "distill" else {"epochs": 12})
            command(*common, f"stage={method}", f"name={name}", *(f"{method}.{k}={v}" for k, v in options.items()))
        command(*common, "stage=export")
        return run, target
