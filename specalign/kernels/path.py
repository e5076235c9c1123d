"""No silent fallback: a kernel's name travels with the reason for it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KernelPath:
    name: str
    reason: str | None = None  # why a faster one is not used

    def __str__(self) -> str:
        return f"{self.name} ({self.reason})" if self.reason else self.name
