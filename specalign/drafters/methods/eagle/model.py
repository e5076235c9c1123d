"""The two variants, and how they start.

Row t pairs the target's features at t with token t + 1, and guesses token t + 2. Training and drafting call the
same `forward`, and differ only in the attention that they pass to it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specalign.data.batches import Batch
from specalign.drafters.common import priors
from specalign.drafters.common.hidden_state_drafter import HiddenStateDrafter, channel_sizes
from specalign.drafters.common.layer_config import choose_rope, chosen_sizes, layer_settings, window
from specalign.drafters.common.layers import KeysAndValues, Layer, norm_if
from specalign.drafters.common.vocabulary import head_rows, likeliest_tokens
from specalign.drafters.formats.portable import read_warm_start
from specalign.drafters.methods.eagle.config import AUX_LAYER_IDS_KEY, choose_aux_layer_ids, make_config, require_target
from specalign.drafters.methods.eagle.settings import Settings
from specalign.drafters.module import BuildContext, MemoryEstimate
from specalign.kernels.vocabulary_loss import Projection
from specalign.target.head import TargetHead
from specalign.target.hidden_states import FINAL_LAYER_ID, HiddenStates
from specalign.target.runner import ALL_POSITIONS
from specalign.target.sizes import head_shape
from specalign.target.source import ModelSource
from specalign.utils.files import read_json

# The queries of the wanted rows, and the keys and values of all rows -> the attended values, shaped as the queries.
Attend = Callable[[Tensor, KeysAndValues], Tensor]


class Eagle(HiddenStateDrafter):
    """What the two variants share."""

    settings: Settings

    def __init__(self, config: dict[str, Any], target: TargetHead) -> None:
        super().__init__(config, target)
        # Training's attention has no window, so its rows stay inside one.
        self.max_length = window(config) or self.max_length

    def forward(
        self, states: Tensor, tokens: Tensor, positions: Tensor, attend: Attend, wanted: Tensor | slice = ALL_POSITIONS
    ) -> Tensor:
        """states [rows, width] -> the next states of the rows `wanted`. The others give only keys and values."""
        layer, residual, inputs = self._enter(states, self.embed(tokens, states))
        cos, sin = self.rotary(positions)
        queries = layer.self_attn.queries(inputs[wanted], (cos[wanted], sin[wanted]))
        states = layer(residual[wanted], attend(queries, layer.self_attn.keys_and_values(inputs, (cos, sin))))
        return self.leave(states)

    def _enter(self, states: Tensor, embedded: Tensor) -> tuple[Layer, Tensor, Tensor]:
        """The layer, its residual stream, and its attention's input."""
        raise NotImplementedError

    def leave(self, states: Tensor) -> Tensor:
        return states

    def first_state(self, hidden_states: HiddenStates) -> Tensor:
        raise NotImplementedError

    def head_input(self, states: Tensor) -> Tensor:
        return states

    def logits(self, states: Tensor) -> Tensor:
        raise NotImplementedError

    def projection(self) -> Projection:
        """From `head_input` to `logits`, for training."""
        raise NotImplementedError


class Eagle3(Eagle):
    def __init__(self, config: dict[str, Any], target: TargetHead) -> None:
        super().__init__(config, target)
        self.aux_layer_ids, width = tuple(config[AUX_LAYER_IDS_KEY]), config["hidden_size"]
        self.fc = nn.Linear(len(self.aux_layer_ids) * config["target_hidden_size"], width, bias=False)
        self.input_norm = norm_if(config.get("norm_before_fc"), self.fc.in_features, config)
        self.fc_norm = nn.ModuleList(
            norm_if(config.get("fc_norm"), config["target_hidden_size"], config) for _ in self.aux_layer_ids
        )
        self.midlayer: Any = Layer(config, ("input_layernorm", "hidden_norm"))
        self.norm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.lm_head = nn.Linear(width, config["draft_vocab_size"], bias=False)

    def fc_inputs(self, hidden_states: HiddenStates) -> list[Tensor]:
        parts = [hidden_states[layer_id] for layer_id in self.aux_layer_ids]
        if self.config.get("norm_before_fc") or self.config.get("fc_norm"):
            parts = self.input_norm(torch.cat(parts, dim=-1).to(self.norm.weight.dtype)).chunk(len(parts), dim=-1)
            parts = [norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)]
        return parts

    def first_state(self, hidden_states: HiddenStates) -> Tensor:
        return self.fuse(self.fc_inputs(hidden_states))

    def _enter(self, states: Tensor, embedded: Tensor) -> tuple[Layer, Tensor, Tensor]:
        layer, normed = self.midlayer, self.midlayer.hidden_norm(states)
        residual = normed if self.config.get("norm_before_residual") else states
        return layer, residual, torch.cat([layer.input_layernorm(embedded), normed], dim=-1)

    def leave(self, states: Tensor) -> Tensor:
        return self.norm(states) if self.config.get("norm_output") else states

    def head_input(self, states: Tensor) -> Tensor:
        return states if self.config.get("norm_output") else self.norm(states)

    def logits(self, states: Tensor) -> Tensor:
        return self.lm_head(self.head_input(states))

    def projection(self) -> Projection:
        return Projection.linear(self.lm_head, self.token_ids)


class Eagle1(Eagle):
    """Its output estimates the target's next final state, which the target's own head reads."""

    aux_layer_ids = (FINAL_LAYER_ID,)

    def __init__(self, config: dict[str, Any], target: TargetHead) -> None:
        super().__init__(config, target)
        self.fc = nn.Linear(2 * config["hidden_size"], config["hidden_size"])
        # SGLang always has this bias and vLLM never does, so it is stored and stays zero.
        self.fc.bias.requires_grad_(False).zero_()
        self.layers: Any = nn.ModuleList([Layer(config, ())])

    def first_state(self, hidden_states: HiddenStates) -> Tensor:
        return hidden_states[FINAL_LAYER_ID]

    def _enter(self, states: Tensor, embedded: Tensor) -> tuple[Layer, Tensor, Tensor]:
        fused = self.fuse([embedded, states])
        return self.layers[0], fused, fused

    def logits(self, states: Tensor) -> Tensor:
        return self.target.logits(states)

    def projection(self) -> Projection:
        return Projection.linear(self.target.lm_head, then=self.target.logit_transform)


def from_config(config: dict[str, Any], target: TargetHead) -> Eagle:
    return Eagle3(config, target) if AUX_LAYER_IDS_KEY in config else Eagle1(config, target)


def prepare(settings: Settings, target: ModelSource, draft: ModelSource | None) -> tuple[int, ...]:
    choose_rope("eagle", settings.rope, target.text_config)
    return choose_aux_layer_ids(settings, target.text_config)


def memory_estimate(settings: Settings, target: ModelSource, draft: ModelSource | None) -> MemoryEstimate:
    config, is_eagle3 = target.text_config, settings.variant == "eagle3"
    width, vocab_size, sizes = config.hidden_size, config.vocab_size, chosen_sizes(settings, config, config.hidden_size)
    keys_and_values = (1 + is_eagle3) * width * sizes["head_dim"] * 2 * sizes["num_key_value_heads"]
    queries, inner = sizes["num_attention_heads"] * sizes["head_dim"], sizes["intermediate_size"]
    inputs = len(choose_aux_layer_ids(settings, config)) if is_eagle3 else 2
    weights = keys_and_values + (2 + is_eagle3) * width * queries + 3 * width * inner + inputs * width**2
    trained = weights
    if is_eagle3:
        vocab_size = min(settings.vocab_size or vocab_size, vocab_size)
        weights += vocab_size * width
        trained = weights if settings.train_head else trained
    num_steps = settings.unroll_steps if is_eagle3 else 1
    activations = 2 * inputs * width + num_steps * (12 * width + 6 * queries + 4 * inner)
    layouts = 2 * weights + config.vocab_size * width if is_eagle3 else weights
    return MemoryEstimate(trained, weights, weights, weights, layouts, vocab_size, activations, num_steps * 4 * inner)


def adopt(settings: Settings, start: Path, target: ModelSource, draft: ModelSource | None) -> dict[str, Any]:
    config = read_json(start / "config.json")
    require_target(start, config, target, *head_shape(target))
    shared = {"layers": config.get(AUX_LAYER_IDS_KEY)} | layer_settings(config)
    shared |= {key: bool(config.get(key)) for key in ("fc_norm", "norm_output")}
    if AUX_LAYER_IDS_KEY not in config:
        return shared | {"variant": "eagle1"}
    return shared | {"variant": "eagle3", "vocab_size": config["draft_vocab_size"]}


@torch.no_grad()
def build(settings: Settings, setup: BuildContext) -> Eagle:
    target, token_ids = setup.target, None
    if setup.start:
        config, tensors = read_warm_start(setup.start, target.source)
    else:
        token_ids = likeliest_tokens(setup.ranking, settings.vocab_size)
        config = make_config(settings, target, target.vocab_size if token_ids is None else len(token_ids))
    module = from_config(config, target)
    module.settings = settings
    sample = setup.sample(module.aux_layer_ids)
    hidden_states = {layer_id: sample.at_labels(states).cpu() for layer_id, states in sample.hidden_states.items()}
    if isinstance(module, Eagle3):
        inputs = module.fc_inputs(hidden_states)
    else:
        inputs = [
            sample.at_labels(F.embedding(sample.input_ids, target.embedding_weight)).cpu(),
            hidden_states[FINAL_LAYER_ID],
        ]
    module.input_scale = torch.cat([channel_sizes(part) for part in inputs])
    if setup.start:
        module.continue_from(tensors, setup.start)
    elif isinstance(module, Eagle3):
        module.set_vocabulary(token_ids)
        if settings.init == "fitted" or not settings.train_head:
            module.lm_head.weight.copy_(head_rows(target, token_ids))
        if settings.init == "fitted":
            with target.device:
                _fit_start(module.to(target.device), sample, setup.ranking)
    if isinstance(module, Eagle3):
        module.lm_head.requires_grad_(settings.train_head)
    return module.to(target.device)


def _fit_start(module: Eagle3, sample: Batch, ranking: Tensor) -> None:
    tokens, hidden_states = priors.text_of(sample)
    priors.pass_hidden_states(module.fc, len(module.aux_layer_ids))
    states, attention = module.first_state(hidden_states), module.midlayer.self_attn
    module.norm.weight.copy_(priors.head_norm(states, hidden_states[FINAL_LAYER_ID]))
    # A row's own token reaches the output only through attention, so half the heads are left for that.
    priors.attend_to_self(attention)
    heads, codes = slice(module.config["num_key_value_heads"] // 2), priors.TokenCodes(module.target, ranking, tokens)
    if heads.stop:
        priors.copy_what_followed(attention, heads, codes, states, tokens, module.norm.weight)
