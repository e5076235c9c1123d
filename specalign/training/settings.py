"""Defines the training loop's settings. The defaults are in conf/train/."""

from dataclasses import dataclass

from specalign.utils.errors import require, require_choice, require_positive

_POSITIVE_KEYS = (
    "max_steps",
    "epochs",
    "learning_rate",
    "batch_size",
    "accumulation_steps",
    "max_length",
    "max_grad_norm",
    "muon_rate_factor",
    "muon_block_size",
    "loss_chunk_size",
    "loss_vocab_size",
    "save_every",
    "num_checkpoints",
    "save_minutes",
    "keep_checkpoints",
    "max_skipped_steps",
)


@dataclass
class TrainSettings:
    """Holds the config section `train`. docs/configuration.md describes each key."""

    strategy: str
    max_steps: int | None
    epochs: float | None
    data_fraction: float
    learning_rate: float | None
    batch_size: int
    accumulation_steps: int
    max_length: int
    warmup_fraction: float
    optimizer: str
    muon_rate_factor: float
    muon_momentum: float
    muon_total_decay: float
    muon_block_size: int | None
    weight_decay: float
    max_grad_norm: float
    precision: str
    loss_chunk_size: int
    loss_vocab_size: int | None
    save_every: int | None
    num_checkpoints: int
    save_minutes: float
    keep_checkpoints: int | None
    max_skipped_steps: int
    offload_optimizer: bool
    gradient_checkpointing: bool
    packing: bool
    compile: bool | None
    together: bool | None
    warm_start: str | None

    @property
    def rows_per_step(self) -> int:
        """Returns the examples in one step of all ranks together, so the number of ranks does not change the result."""
        return self.batch_size * self.accumulation_steps

    def check(self, section: str) -> None:
        """Raises `UserError` for an invalid setting."""
        require_choice(f"{section}.strategy", self.strategy, ["single", "zero2", "zero3"])
        require(
            self.strategy != "single" or not self.offload_optimizer,
            f"{section}.offload_optimizer needs {section}.strategy=zero2 or zero3.",
        )
        require_choice(f"{section}.precision", self.precision, ["auto", "fp32", "bf16"])
        require_choice(f"{section}.optimizer", self.optimizer, ["auto", "adamw", "muon"])
        require(0 <= self.muon_momentum < 1, f"{section}.muon_momentum must be from 0 to below 1.")
        require_positive(section, self, *_POSITIVE_KEYS)
        require(
            0 < self.data_fraction <= 1,
            f"{section}.data_fraction must be above 0 and at most 1, not {self.data_fraction}.",
        )
        require(0 <= self.warmup_fraction < 1, f"{section}.warmup_fraction must be from 0 to below 1.")
        require(self.muon_total_decay >= 0, f"{section}.muon_total_decay must be 0 or more.")
        require(self.weight_decay >= 0, f"{section}.weight_decay must be 0 or more.")
