"""Any attention-only causal model from transformers, as the decoder and the trainer see it."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specalign.errors import UserError, require, summary
from specalign.target.architecture import context_length, decoder_layers, places_by_cache_slot
from specalign.target.cache import KVCache
from specalign.target.head import LogitTransform
from specalign.target.loading import Placement, load_weights, rounding_tolerance
from specalign.target.masks import tree_mask
from specalign.target.sharding import Shards, load_sharded
from specalign.target.source import ModelSource

FINAL = -1
"""The key, in `Features`, of the state that the head reads. Any other key h is the input of layer h."""

Features = dict[int, Tensor]

ALL, LAST, NONE = slice(None), slice(-1, None), slice(0, 0)


@dataclass(frozen=True)
class Pass:
    logits: Tensor  # [batch, positions asked for, vocabulary]
    features: Features  # each [batch, tokens, width]


class LanguageModel:
    """A target, or a draft model. Features are read with hooks, so no model file is forked."""

    def __init__(self, model: Any, source: ModelSource, placement: Placement) -> None:
        self.model, self.source, self.placement = model, source, placement
        self.device = placement.device
        self.shards: Shards | None = None
        self.config = model.config.get_text_config(decoder=True)
        self.context_length = context_length(self.config)
        self.vocab_size: int = model.get_output_embeddings().out_features
        self.hidden_size: int = model.get_output_embeddings().in_features
        arguments = inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if "cache" in arguments else "past_key_values"
        self._takes_positions = "position_ids" in arguments
        require(
            self._cache_argument in arguments,
            f"{source.name} has no KV cache that can be rolled back. Recurrent models are not supported.",
        )

    @classmethod
    def load(cls, source: ModelSource, placement: Placement) -> "LanguageModel":
        if not placement.sharded_over:
            return cls.for_inference(load_weights(source, placement.device, placement.dtype), source, placement)
        model, shards = load_sharded(source, placement, placement.sharded_over)
        loaded = cls.for_inference(model, source, placement)
        loaded.shards = shards
        return loaded

    @contextmanager
    def uneven_passes(self) -> Iterator[None]:
        """Inside, each rank runs as many passes as it likes. Elsewhere, the ranks of a sharded target run the same."""
        yield
        if self.shards:
            self.shards.serve()

    @classmethod
    def for_inference(cls, model: Any, source: ModelSource, placement: Placement) -> "LanguageModel":
        """Takes over `model`, whose linear layers are packed in place."""
        placement.linear.pack(model)
        wrapped = cls(model, source, placement)
        wrapped._check_rollback()
        return wrapped

    def __call__(
        self,
        input_ids: Tensor,
        cache: KVCache | None = None,
        *,
        taps: Sequence[int] = (),
        logits_at: slice = ALL,
        positions: Tensor | None = None,
        mask: Any = None,
    ) -> Pass:
        """One pass over input_ids [batch, tokens]. The head runs only on the positions `logits_at`."""
        features: Features = {}

        def read_final(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            features[FINAL] = args[0]
            return args[0][:, logits_at]

        def read_tap(tap: int, _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
            features[tap] = args[0] if args else kwargs["hidden_states"]

        arguments = {"attention_mask": mask, self._cache_argument: cache, "use_cache": cache is not None}
        if positions is not None and self._takes_positions:
            arguments["position_ids"] = positions
        with ExitStack() as hooks:
            hooks.enter_context(self.model.get_output_embeddings().register_forward_pre_hook(read_final))
            for tap in set(taps) - {FINAL}:
                hook = functools.partial(read_tap, tap)
                hooks.enter_context(self.layers[tap].register_forward_pre_hook(hook, with_kwargs=True))
            logits = self.model(input_ids=input_ids, **arguments).logits
        return Pass(logits, {tap: features[tap] for tap in taps})

    def tree_pass(self, tokens: Tensor, ancestry: Tensor, cache: KVCache, taps: Sequence[int] = ()) -> Pass:
        """One pass over a tree of tokens [nodes], in which node i sees the cache and the nodes `ancestry[i]`."""
        positions = cache.length + ancestry.sum(-1) - 1
        mask = tree_mask(self.config, ancestry, positions, cache.length, self.placement.dtype)
        return self(tokens[None], cache, taps=taps, positions=positions[None], mask=mask)

    def logits(self, final: Tensor, token_ids: Tensor | None = None) -> Tensor:
        """The model's own logits, rebuilt from final states; with `token_ids`, for those tokens alone."""
        head, final = self.model.get_output_embeddings(), final.to(self.placement.dtype)
        if token_ids is not None:
            bias = None if head.bias is None else head.bias[token_ids]
            return self.logit_transform(F.linear(final, head.weight[token_ids], bias))
        # A packed head has no backward pass.
        return self.logit_transform(F.linear(final, head.weight, head.bias) if final.requires_grad else head(final))

    def tensor(self, token_ids: Sequence[int]) -> Tensor:
        return torch.tensor(token_ids, dtype=torch.long, device=self.device)

    @property
    def embedding_weight(self) -> Tensor:
        return self.model.get_input_embeddings().weight

    @property
    def head_weight(self) -> Tensor:
        return self.model.get_output_embeddings().weight

    @functools.cached_property
    def logit_transform(self) -> LogitTransform:
        """Checked against the model itself, because a wrong teacher would train a useless drafter in silence."""
        if self.source.is_quantised:
            head = getattr(self.model.get_output_embeddings(), "weight", None)
            require(
                isinstance(head, Tensor) and head.dtype == self.placement.dtype,
                f"The head of {self.source.name} is quantised, and drafters start from it. Quantise only its layers.",
            )
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            own = self(self._probe()[None], taps=[FINAL])
            raw = self.model.get_output_embeddings()(own.features[FINAL])
        best = min(LogitTransform.candidates(self.config), key=lambda apply: float((apply(raw) - own.logits).norm()))
        require(
            self._close(best(raw), own.logits),
            f"{self.source.name} changes its logits after the head in a way that specalign cannot rebuild, so no "
            "drafter can be trained with it. Lookup and untrained drafts still work.",
        )
        return best

    @functools.cached_property
    def tree_obstacle(self) -> str | None:
        """Why this model can verify only chains, or None."""
        if not self._takes_positions or places_by_cache_slot(self.config):
            return "its attention takes positions from the order of the cache (ALiBi or local attention)"
        if self._ignores_window():
            return "its config sets sliding_window, which this architecture does not apply (remove the key)"
        tokens, cache = self._probe()[:5], KVCache()
        # Two branches under the root: 0-1 and 0-2-3.
        ancestry = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]], device=self.device).bool()
        try:
            with torch.inference_mode():
                self(tokens[None, :1], cache)
                branch = self.tree_pass(tokens[1:], ancestry, cache).logits[0, -1]
                chain = self(tokens[None, [0, 1, 3, 4]]).logits[0, -1]
        except (RuntimeError, ValueError, TypeError, AttributeError, IndexError) as error:
            return f"it does not take a tree's attention mask ({summary(error)})"
        return None if self._close(branch, chain) else "it does not follow a tree's attention mask"

    @torch.inference_mode()
    def _ignores_window(self) -> bool:
        """A converted model may carry a window that its code never reads, and that a tree's mask would apply."""
        window, tokens = getattr(self.config, "sliding_window", None), self._probe()[None]
        if not window or window >= self.context_length or getattr(self.config, "layer_types", None):
            return False
        usual = self(tokens).logits
        try:
            self.config.sliding_window = 1 + (window == 1)
            return torch.equal(self(tokens).logits, usual)
        finally:
            self.config.sliding_window = window

    @functools.cached_property
    def layers(self) -> nn.ModuleList:
        return decoder_layers(self.model, self.source.name)

    @torch.no_grad()
    def require_packing(self) -> None:
        """transformers tells packed rows apart by their positions, but not in every architecture."""
        tokens = self._probe()[None]
        packed = self(tokens, positions=self.tensor([0, 1, 2, 3, 0, 1])[None]).logits[:, 4:]
        require(
            self._close(packed, self(tokens[:, 4:]).logits),
            f"{self.source.name} lets packed rows attend to each other. Set train.packing=false.",
        )

    @torch.inference_mode()
    def _check_rollback(self) -> None:
        """Catches state outside the KV cache that the config did not reveal."""
        tokens, cache = self._probe()[None], KVCache()
        refusal = f"{self.source.name} cannot roll back a rejected draft, so it is not an attention-only causal model"
        try:
            self(torch.cat([tokens[:, :3], tokens[:, :2]], dim=1), cache, logits_at=LAST)
            cache.keep(3)
            resumed, whole = self(tokens[:, 3:], cache).logits, self(tokens).logits[:, 3:]
        except (RuntimeError, ValueError, TypeError, AttributeError, IndexError, AssertionError) as error:
            # Such as a config that calls weights quantised which are not.
            require(not self.source.is_quantised, f"{self.source.name} does not run as its quantization_config says.")
            raise UserError(f"{refusal} that specalign can run: {summary(error)}") from error
        require(whole.isfinite().any(), f"{self.source.name} gives NaN logits. Check its weights, or use float32.")
        require(self._close(resumed, whole), f"{refusal}.")

    def _probe(self) -> Tensor:
        return self.tensor([self.vocab_size * eighth // 8 for eighth in range(1, 7)])

    def _close(self, logits: Tensor, expected: Tensor) -> bool:
        if logits.shape != expected.shape:
            return False
        logits, expected = (tensor.float().nan_to_num(neginf=0.0) for tensor in (logits, expected))
        return bool((logits - expected).norm() <= rounding_tolerance(self.placement.dtype) * expected.norm())
