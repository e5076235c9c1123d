"""Compares the memory estimate with the tensors that a tiny target and a tiny trainer really hold."""

import pytest
import tiny
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from specalign.cli.compose import compose_command
from specalign.decoding.loop import Decoder
from specalign.planning.hardware import Hardware
from specalign.planning.memory import Phase, estimate_memory
from specalign.planning.planned_run import CorpusSize, PlannedRun, plan_drafters
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.target.source import ModelSource

# On a GPU nothing is added for loading or packing, so the loading phase is just the process and the target.
ONE_GPU = Hardware(device_type="cuda", num_ranks=1, memory_bytes=80e9, dtype=torch.float32, packs_bf16=False)


def tensor_bytes(tensors):
    return sum(tensor.nbytes for tensor in tensors)


def planned_bytes(run, phase):
    """Returns what the estimate adds to the loaded target in this phase."""
    peaks = {memory.phase: memory.peak_bytes for memory in estimate_memory(run, ONE_GPU)}
    return peaks[phase] - peaks[Phase.LOADING]


def test_generation_is_planned_with_the_size_of_a_real_kv_cache(zoo, tmp_path):
    target = tiny.load(zoo.folder("llama"))
    batch_size = 8
    length = 200

    # A caller's own decoder keeps its cache afterwards.
    prompts = [[5]] * batch_size
    tiny.answer_batch(
        target, prompts, length - 1, aux_layer_ids=[FINAL_LAYER_ID], batch_size=batch_size, decoder=Decoder(target)
    )
    real = target.cache.num_bytes

    config = compose_command([f"run_dir={tmp_path}", "target.model=tiny", f"generate.batch_size={batch_size}"]).config
    corpus = CorpusSize(num_examples=100, num_train_examples=90, max_prompt_length=1, answer_length=length - 1)
    run = PlannedRun(config=config, target=target.source, corpus=corpus, drafters=[])
    assert real <= planned_bytes(run, Phase.GENERATE) < 1.1 * real


@pytest.mark.parametrize("drafter", tiny.DRAFTERS)
def test_training_is_planned_with_the_size_of_a_real_trainers_state(zoo, tmp_path, drafter):
    target = zoo.target("llama")
    examples = zoo.rows("llama")
    trainer, schedule = tiny.make_trainer(drafter, target, examples, zoo.draft("llama"), max_steps=1, precision="fp32")

    # The gradients exist only until the end of a step.
    tensors = list(trainer.module.parameters())

    def collect_gradients_and_moments(optimiser, *_):
        for parameter, state in optimiser.state.items():
            tensors.extend([parameter.grad, state["exp_avg"], state["exp_avg_sq"]])

    with register_optimizer_step_post_hook(collect_gradients_and_moments):
        list(trainer.steps(examples, schedule))
    for key, momentum in trainer.state().items():
        if key.startswith("momentum/"):
            tensors.extend([momentum, momentum])  # the gradient is as large

    method, options = tiny.DRAFTERS[drafter]
    overrides = [f"{method}.{key}={value}" for key, value in options.items()]
    config = compose_command([f"run_dir={tmp_path}", "target.model=tiny", "train.precision=fp32", *overrides]).config
    drafters = plan_drafters(config, {drafter: method}, target.source, ModelSource.find(str(zoo.draft("llama"))))
    # Examples of no tokens have no activations, which leaves the weights, the gradients and the moments.
    corpus = CorpusSize(num_examples=100, num_train_examples=90)
    run = PlannedRun(config=config, target=target.source, corpus=corpus, drafters=drafters)
    assert planned_bytes(run, Phase.TRAIN) == pytest.approx(tensor_bytes(tensors), rel=0.02)
