"""plan.json: the figures of `stage=plan`. The field names are the keys of that file."""

from dataclasses import asdict, dataclass
from pathlib import Path

from specalign.planning.disk import OutputFolders, hidden_state_bytes, stored_state_bytes
from specalign.planning.hardware import Hardware
from specalign.planning.memory import estimate_memory
from specalign.planning.planned_run import PlannedRun
from specalign.planning.rates import Rates
from specalign.planning.roofline import DISK_BYTES_PER_SECOND
from specalign.planning.seconds import TimeEstimate
from specalign.utils.files import write_json

PLAN_FILE = "plan.json"
FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class HiddenStatePrices:
    """Sets storing every hidden state against recomputing them all in each epoch."""

    all_bytes: float
    stored_bytes: float  # under this run's settings and free disk
    store_seconds: float  # writing them once, and reading them in each epoch
    recompute_seconds: float


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Holds the figures of a whole run, from an empty folder."""

    basis: str
    is_measured: bool
    seconds: dict[str, float]  # by stage, and a training's by its drafter's name
    gpu_hours: dict[str, float]
    answer_tokens: int
    break_even_accepted_length: dict[str, float]  # by drafter, for one request and a chain of `eval.chain_length`
    hidden_states: HiddenStatePrices
    peak_memory_bytes: float

    @classmethod
    def of(cls, run: PlannedRun, rates: Rates, hardware: Hardware, folders: OutputFolders) -> "Plan":
        all_bytes = hidden_state_bytes(run, hardware.dtype)
        stored_bytes = stored_state_bytes(run, hardware.dtype, folders)
        estimate = TimeEstimate(run, rates, stored_share=stored_bytes / all_bytes)

        seconds = estimate.by_stage()
        return cls(
            basis=rates.basis,
            is_measured=rates.is_measured,
            seconds=seconds,
            gpu_hours={stage: rates.num_gpus * value / 3600 for stage, value in seconds.items()},
            answer_tokens=round(run.corpus.num_examples * rates.answer_length),
            break_even_accepted_length={drafter.name: estimate.break_even_length(drafter) for drafter in run.drafters},
            hidden_states=HiddenStatePrices(
                all_bytes=all_bytes,
                stored_bytes=stored_bytes,
                store_seconds=(1 + estimate.num_epochs) * all_bytes / DISK_BYTES_PER_SECOND,
                recompute_seconds=estimate.recomputing(),
            ),
            peak_memory_bytes=max(phase.peak_bytes for phase in estimate_memory(run, hardware)),
        )

    def write(self, run_folder: Path) -> None:
        write_json(run_folder / PLAN_FILE, {"format_version": FORMAT_VERSION} | asdict(self))
