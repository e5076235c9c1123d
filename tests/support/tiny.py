"""Builds tiny random models, and trains drafters on them.

Importing this module needs neither Hydra nor datasets. `command` imports them when it is called.
"""

import json
import random
import shutil
from contextlib import contextmanager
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
from specalign.decoding.generate import generate_plain
from specalign.decoding.known_texts import KnownTexts
from specalign.decoding.policies.cost_model import CostModel, DraftCost, TargetCost
from specalign.decoding.request import Request
from specalign.decoding.sampling import SamplingParams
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

BOS = 0
EOS = 2
NUM_TOKENS = 260
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# "wide" builds the native kernels with AVX-512's 16 lanes, which the compiler splits into AVX2 instructions. A CPU
# without AVX-512 can then test that layout. It is built with -O0, because optimising it takes minutes.
native._INSTRUCTION_SETS["wide"] = (16, "-mavx2", "-mfma", "-O0")
# "narrow" has NEON's 4 lanes, and the thread pool that replaces OpenMP.
native._INSTRUCTION_SETS["narrow"] = (4, "-mfma", "-O1", "-fno-openmp", "-pthread")
_INSTRUCTION_SETS_BY_CPU = {"AVX512": ["AVX512", "AVX2", "narrow"], "AVX2": ["AVX2", "wide", "narrow"]}
# The builds of the native kernels that this CPU can run.
RUNNABLE = _INSTRUCTION_SETS_BY_CPU.get(torch.backends.cpu.get_cpu_capability(), [])
needs_x86 = pytest.mark.skipif(not RUNNABLE, reason="the native kernel needs AVX2")

WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
# With its scaled embedding tied to its LM head, a random Gemma only repeats its input.
GEMMA = {"head_dim": 16, "tie_word_embeddings": False}
# The config values that `make_model` sets for each model type.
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
# These model types do not take both of Llama's config keys `intermediate_size` and `num_key_value_heads`.
_OLDER_FAMILIES = ("gpt2", "bloom", "mpt", "opt", "gpt_neo", "gptj", "falcon", "gpt_neox", "gpt_bigcode")
# Llama 3's RoPE scaling.
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}

# Keeps evaluation short. It leaves out the adaptive draft shape, whose rounds depend on the machine's speed.
SHORT_AUDIT = ["eval.audit_tokens=16", "eval.audit_prompts=2", "eval.shapes=['tree:7x3']"]
# Made-up timings. With the real timings of a tiny model, the adaptive policy would seldom draft.
COSTS = CostModel(
    target=TargetCost(token_counts=[1, 4, 64], seconds=[1, 1.1, 6]),
    drafters=[DraftCost(first_level_seconds=0.03, next_level_seconds=0.03, catch_up_seconds=0.001)] * 2,
)

# Gives a drafter's decoder layer the same shape as the target's.
TARGETS_LAYER = {"mlp_width": 96, "grouped_attention": True}
# Maps each test drafter's name to its method and that method's settings.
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
# The tests that run for every drafter leave this one out: its drafting logits are not those that its main loss scores.
DFLASH2 = {"dflash2": ("dspark", {"learning_rate": 1e-2, "variant": "dflash2", "block_size": 5, "selector_rank": 16})}
# These need a target of `architectures.py` that ships with one.
SHIPPED_DRAFTERS = {"mtp": ("mtp", {"learning_rate": 3e-3})}


# Tokenizers and models.


def make_tokenizer(template=CHATML, swap=False):
    """Builds a byte-level tokenizer with three special tokens and one merge.

    Both the tokenizer and the default chat template add BOS. `swap` exchanges the ids of two tokens.
    """
    symbols = ["<s>", "<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    if swap:
        symbols.insert(40, symbols.pop(41))
    vocabulary = {symbol: token_id for token_id, symbol in enumerate(symbols)}

    backend = Tokenizer(models.BPE(vocab=vocabulary, merges=[("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])

    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        unk_token="<s>",
        extra_special_tokens=["<|im_start|>"],
    )
    tokenizer.chat_template = template
    return tokenizer


def make_ascii_tokenizer():
    """Builds a tokenizer whose tokens all decode to ASCII.

    With `make_tokenizer`, a random model generates invalid UTF-8, which llama-server cannot return.
    """
    tokenizer = make_tokenizer()
    serialised = json.loads(tokenizer.backend_tokenizer.to_str())

    vocabulary = {}
    for token, token_id in serialised["model"]["vocab"].items():
        # Byte-level BPE spells the newline as Ċ and the space as Ġ.
        decodes_to_ascii = token.isascii() or token in "ĊĠ"
        vocabulary[token if decodes_to_ascii else f"t{token_id}"] = token_id
    serialised["model"]["vocab"] = vocabulary

    backend = Tokenizer.from_str(json.dumps(serialised))
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHATML, **tokenizer.special_tokens_map)


def make_model(folder, family="llama", seed=0, tokenizer=None, sharpness=3, **overrides):
    """Saves a random model and a tokenizer in `folder`, and returns the folder.

    `sharpness` is roughly the factor on the logits. `overrides` are values for the model's config.
    """
    config = {
        "vocab_size": NUM_TOKENS,
        "hidden_size": 64,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
        "initializer_range": 0.2,
        "max_position_embeddings": 256,
    }
    if family not in _OLDER_FAMILIES:
        config |= {"intermediate_size": 96, "num_key_value_heads": 2}
    config |= FAMILIES.get(family, {})
    config |= overrides

    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **config))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Fresh norms and biases are all ones or zeros, which hides a mistake in applying them.
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
            # Scale the final norm up, because a drafter cannot learn the top token of a flat distribution.
            if name in ("model.norm.weight", "transformer.ln_f.weight"):
                parameter += sharpness - 1

    model.save_pretrained(folder)
    tokenizer = tokenizer or make_tokenizer()
    tokenizer.save_pretrained(folder)
    return folder


def make_adapter(folder, base, **lora):
    """Saves a LoRA adapter with two added tokens and its own chat template. Returns the unmerged PEFT model."""
    from peft import LoraConfig, get_peft_model

    tokenizer = make_tokenizer(template="{% for m in messages %}<|ask|>{{ m.content }}{% endfor %}<|reply|>")
    tokenizer.add_tokens(["<|ask|>", "<|reply|>"], special_tokens=True)

    torch.manual_seed(3)
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    options = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    options |= lora
    model = get_peft_model(model, LoraConfig(**options)).eval()

    model.save_pretrained(folder, save_embedding_layers=True)
    tokenizer.save_pretrained(folder)
    return model


def edit_json(path, **changes):
    """Sets top-level keys in a JSON file. The value "drop" removes a key."""
    values = json.loads(path.read_text()) | changes
    kept = {key: value for key, value in values.items() if value != "drop"}
    path.write_text(json.dumps(kept))


def load(folder, device="cpu", **placement):
    """Loads the model in `folder` as a `ModelRunner`."""
    source = ModelSource.find(str(folder))
    return ModelRunner.load(source, Placement.choose(source, device, **placement))


@contextmanager
def loaded_shapes():
    """Yields a set that collects the shape of every parameter that gets real values inside the block."""
    shapes = set()

    def record(module, name, parameter):
        if not parameter.is_meta:
            shapes.add(tuple(parameter.shape))

    with torch.nn.modules.module.register_module_parameter_registration_hook(record):
        yield shapes


# Prompts and answers.


def reference_answer(model, prompt, length, **options):
    """Returns the new tokens of transformers' own greedy decoding."""
    input_ids = torch.tensor([prompt], device=model.device)
    options |= {"attention_mask": torch.ones_like(input_ids), "do_sample": False, "pad_token_id": EOS}
    output_ids = model.generate(input_ids=input_ids, max_new_tokens=length, **options)
    return output_ids[0, len(prompt) :].tolist()


def chat_prompt(target, text):
    """Returns the token ids of a chat with one user message."""
    return encode_chat(target.source.tokenizer, [{"role": "user", "content": text}])


def random_prompts(count, seed=0, vocab=NUM_TOKENS):
    """Returns prompts of random token ids. Each ends with the highest id, which is an added token if there are any."""
    rng = random.Random(seed)
    prompts = []
    for _ in range(count):
        length = rng.randint(3, 12)
        token_ids = rng.choices(range(vocab), k=length)
        prompts.append([*token_ids, vocab - 1])
    return prompts


def answer_batch(
    target, prompts, length, sampling=None, stops=(), aux_layer_ids=(), batch_size=8, seeds=None, **options
):
    """Decodes the prompts without a drafter, and returns their outputs in the same order."""
    seeds = seeds or range(len(prompts))
    requests = [
        Request(prompt, length, sampling or SamplingParams(), stops, seed, aux_layer_ids=aux_layer_ids)
        for prompt, seed in zip(prompts, seeds, strict=True)
    ]
    outputs_by_index = dict(generate_plain(target, requests, batch_size, **options))
    return [outputs_by_index[index] for index in range(len(prompts))]


def answered(target, prompts, length=24, sampling=None):
    """Returns a training example for each prompt, with `length` tokens that the target generated."""
    outputs = answer_batch(target, prompts, length, sampling)
    return [
        Example(
            row_id=index,
            split="train",
            category="",
            input_ids=prompt + output.token_ids,
            loss_mask=[0] * len(prompt) + [1] * length,
            finish_reason="length",
        )
        for index, (prompt, output) in enumerate(zip(prompts, outputs, strict=True))
    ]


# Training and exporting.


def defaults(path):
    """Reads a file of default settings, given its path within conf/."""
    return yaml.safe_load((bundled("conf") / path).read_text())


def make_trainer(drafter, target, rows, draft=None, method_options=(), start=None, **train):
    """Builds a trainer and its schedule for the drafter `DRAFTERS[drafter]`.

    `rows` are the training examples, `draft` is the folder of a draft model, `start` is a checkpoint to warm-start
    from, and `train` overrides the `train.*` settings.
    """
    method_name, drafter_options = (DRAFTERS | DFLASH2 | SHIPPED_DRAFTERS)[drafter]
    method = get_method(method_name)
    method_values = defaults(f"method/{method_name}.yaml") | drafter_options | dict(method_options)
    settings = settings_class(method_name)(**method_values)
    train_values = defaults("train/default.yaml") | train
    train_settings = TrainSettings(**train_values)

    hidden_state_source = ModelHiddenStates(target)
    draft_source = ModelSource.find(str(draft)) if draft else None
    if start:
        inherited = method.warm_start_settings(settings, start, target.source, draft_source)
        settings = replace(settings, **inherited)
    method.prepare(settings, target.source, draft_source)

    torch.manual_seed(0)
    answers = [example.input_ids[len(example.prompt_ids) :] for example in rows]
    ranking = rank_tokens(answers, target.vocab_size)
    context = BuildContext(
        target=target.head,
        draft=draft_source,
        ranking=ranking,
        sample=lambda aux_layer_ids: make_batch(rows, aux_layer_ids, hidden_state_source),
        start=start,
        num_answer_tokens=sum(map(len, answers)),
    )
    module = method.build(settings, context)

    trainer = Trainer(
        method=method,
        module=module,
        target=target.head,
        source=hidden_state_source,
        settings=train_settings,
        ranking=ranking,
        is_warm_start=start is not None,
    )
    schedule = Schedule(train_settings, settings, len(rows), seed=0)
    return trainer, schedule


def train(folder, drafter, target, rows, draft=None, steps=30, **options):
    """Trains a drafter and saves it under `folder`. Returns the trainer and the checkpoint's folder."""
    trainer, schedule = make_trainer(drafter, target, rows, draft, max_steps=steps, **options)
    list(trainer.steps(rows, schedule))

    manifest = CheckpointManifest(
        name=drafter,
        method=trainer.method.name,
        step=steps,
        target=target.source.identity(),
        validation=trainer.validate(rows, chain_length=3),
    )
    checkpoint = save_checkpoint(folder, trainer.method, trainer.module, manifest)
    return trainer, checkpoint


def export(trainer, checkpoint, folder):
    """Exports a checkpoint in every engine's layout. It writes no model card, and does not check the export."""
    folder.mkdir()
    trainer.method.export(checkpoint, folder, trainer.target.source)
    trainer.method.write_layouts(folder, trainer.target.source, draft_length=3)
    write_manifest(folder, StoredDrafter.open(checkpoint).manifest)
    return folder


def with_published_features(checkpoint, folder, window=5):
    """Copies an EAGLE-3 checkpoint, and turns on every architecture option that only other trainers produce."""
    config, tensors = read_portable(checkpoint)
    hidden_size = config["hidden_size"]

    torch.manual_seed(0)
    for index in range(config["num_aux_hidden_states"]):
        tensors[f"fc_norm.{index}.weight"] = 1 + torch.rand(hidden_size)
    for norm in ("q_norm", "k_norm"):
        tensors[f"midlayer.self_attn.{norm}.weight"] = 1 + torch.rand(config["head_dim"])
    tensors["embed_tokens.weight"] = torch.randn(config["vocab_size"], hidden_size)

    config |= {
        "norm_before_residual": True,
        "fc_norm": True,
        "norm_output": True,
        "layer_types": ["sliding_attention"],
        "sliding_window": window,
    }
    write_portable(folder, config, tensors)
    return folder


# Drafting with teacher forcing.


class Forced(SamplingParams):
    """Teacher-forces one sequence: it records each level's logits, and drafts the true token whatever the logits are.

    Before drafting, set `seen` to a list for the logits, and `truth` to an iterator over the true tokens.
    """

    def draft_tokens(self, logits, uniforms):
        self.seen.append(logits[0])
        return torch.tensor([next(self.truth)]), None


def along(proposer, target, ids, anchor, shape, sampling=None):
    """Returns `KnownTexts` for drafting along `ids`, with one sequence whose anchor is at position `anchor`."""
    output = target(torch.tensor([ids]), aux_layer_ids=proposer.aux_layer_ids)
    hidden_states = {layer_id: states[0] for layer_id, states in output.hidden_states.items()}
    request = Request(ids[:anchor], len(ids) + shape.depth, sampling or SamplingParams(), seed=0)
    return KnownTexts(target, proposer, [request], [ids], [hidden_states], shape)


def move_anchor(known, ids, anchor):
    """Appends `ids` to the only sequence of `known`, up to and including position `anchor`."""
    (sequence,) = known.sequences
    sequence.append_tokens(ids[len(sequence.token_ids) : anchor + 1])


def forced_logits(proposer, target, ids, anchors, depth):
    """Returns only the logits of `forced_drafts`."""
    _, logits = forced_drafts(proposer, target, ids, anchors, depth)
    return logits


@torch.inference_mode()
def forced_drafts(proposer, target, ids, anchors, depth):
    """Drafts a teacher-forced chain along `ids` from each position in `anchors`, which must ascend.

    Returns the drafts, and their logits [anchors, depth, vocabulary].
    """
    shape = DraftShape.chain(depth)
    forced = Forced()
    forced.seen = []
    known = along(proposer, target, ids, anchors[0], shape, forced)

    drafts = []
    for anchor in anchors:
        move_anchor(known, ids, anchor)
        forced.truth = iter(ids[anchor + 1 :])
        drafts.append(known.draft(known.sequences, shape))

    logits = torch.stack(forced.seen).unflatten(0, (len(anchors), depth))
    return drafts, logits


# Data, the Hub and the command line.


def conversations(path, max_rows=None, **options):
    """Reads all the conversations of a dataset, which is given as a path or a `DatasetSpec`."""
    dataset_spec = path if isinstance(path, DatasetSpec) else DatasetSpec.of(str(path), max_rows, **options)
    read_log = open_read_log(dataset_spec)
    found = list(stream_conversations(dataset_spec, read_log))
    read_log.close(len(found))
    return found


def mock_hub(monkeypatch, folder, home):
    """Makes a download of the model org/NAME copy from `folder`/NAME. Returns the cache folder that it copies to."""
    cache_folder = home / "cache"

    def download(name, revision, **patterns):
        repository = folder / name.removeprefix("org/")
        snapshot = cache_folder / name
        files = [path.relative_to(repository).as_posix() for path in repository.rglob("*") if path.is_file()]
        for file in filter_repo_objects(files, **patterns):
            (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(repository / file, snapshot / file)
        return snapshot

    monkeypatch.setattr("specalign.target.hub.snapshot_download", download)
    return cache_folder


def write_prompts(path, count=24, prefix="Question"):
    """Writes a JSONL file of chats that differ in length and alternate between the categories a and b."""
    lines = []
    for index in range(count):
        question_marks = "?" * (index % 5)
        message = {"role": "user", "content": f"{prefix} {index}{question_marks}"}
        record = {"category": "ab"[index % 2], "messages": [message]}
        lines.append(json.dumps(record) + "\n")
    path.write_text("".join(lines))
    return path


def command(*overrides):
    """Runs a specalign command in this process: on the CPU, with no tracker, and with a short evaluation."""
    from specalign.cli.compose import compose_command
    from specalign.stages.pipeline import run_pipeline

    composed = compose_command(["tracker=none", "target.device=cpu", *SHORT_AUDIT, *overrides])
    run_pipeline(composed)


def export_drafters(root, target, names):
    """Trains and exports these drafters of `DRAFTERS` through the command line, and returns the run's folder."""
    run = root / "exported"

    # The draft model is the target plus a little noise, so that its tokens are often accepted.
    draft = shutil.copytree(target, root / "served-draft")
    tensors = load_file(draft / "model.safetensors")
    noisy = {name: tensor + 0.004 * torch.randn_like(tensor) for name, tensor in tensors.items()}
    save_file(noisy, draft / "model.safetensors", metadata={"format": "pt"})

    data = write_prompts(root / "served.jsonl", count=10)
    common = [
        f"run_dir={run}",
        f"target.model={target}",
        f"draft.model={draft}",
        "generate.max_new_tokens=16",
        f"data.path={data}",
        "train.num_checkpoints=2",
    ]
    for name in names:
        method, options = (DRAFTERS | DFLASH2)[name]
        training = {"learning_rate": 1e-4, "epochs": 1} if method == "distill" else {"epochs": 12}
        method_settings = [f"{method}.{key}={value}" for key, value in (options | training).items()]
        command(*common, f"stage={method}", f"name={name}", *method_settings)
    command(*common, "stage=export")
    return run


class Zoo:
    """Builds each model and drafter once for the whole test run.

    A `family` is a key of `FAMILIES`, or "adapter" for a LoRA adapter on the Llama model.
    """

    def __init__(self, root):
        self.root = root
        for name in ("folder", "draft", "reference", "target", "rows", "trained", "exported"):
            setattr(self, name, cache(getattr(self, name)))

    def folder(self, family):
        """Returns the target's folder."""
        folder = self.root / family
        if family == "adapter":
            self._adapter = make_adapter(folder, base=self.folder("llama"))
            return folder
        return make_model(folder, family)

    def draft(self, family):
        """Returns the folder of a two-layer draft model with the target's architecture."""
        if family == "adapter":
            family = "llama"
        overrides = {"num_hidden_layers": 2}
        if "layer_types" in FAMILIES[family]:
            overrides["layer_types"] = WINDOWED["layer_types"][:2]
        return make_model(self.root / f"{family}-draft", family, seed=1, **overrides)

    def reference(self, family):
        """Returns the target as transformers or PEFT runs it."""
        folder = self.folder(family)
        if family == "adapter":
            return self._adapter
        return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")

    def target(self, family):
        """Returns the target as a `ModelRunner`."""
        return load(self.folder(family))

    def rows(self, family):
        """Returns four training examples that the target generated."""
        target = self.target(family)
        return answered(target, random_prompts(4, vocab=target.vocab_size))

    def trained(self, family, drafter):
        """Returns the trainer and the checkpoint of a drafter that was trained on those examples."""
        folder = self.root / f"{family}-checkpoints"
        return train(folder, drafter, self.target(family), self.rows(family), draft=self.draft(family))

    def exported(self):
        """Returns the folder of a run that has exported every drafter, and the folder of its target."""
        target = make_model(self.root / "served", tokenizer=make_ascii_tokenizer())
        return export_drafters(self.root, target, DRAFTERS), target
