"""What is measured, where it is found, and how it is gated."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class EventTag:
    tag: str
    folder: str | None = None  # a regex for the event files' folder, relative to the output
    rate: bool = False  # the source counts steps per second, and the metric seconds per step


@dataclass(frozen=True, slots=True)
class LogPattern:
    regex: str  # the value is the group `value`, or else the first; `step` is optional
    rate: bool = False


@dataclass(frozen=True, slots=True)
class JsonField:
    file: str
    field: str
    where: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True, slots=True)
class Clock:
    """One of the times that every case reports, such as `wall_time`."""

    name: str


Source = EventTag | LogPattern | JsonField | Clock
Summary = Literal["steady", "last", "first", "median", "mean", "min", "max", "sum"]

CLOCKS = ("wall_time", "startup_time", "compile_time", "queue_time", "pull_time")


@dataclass(frozen=True, slots=True)
class Metric:
    name: str
    sources: tuple[Source, ...]  # the first that has points is used
    unit: str = ""
    better: Literal["lower", "higher"] = "lower"
    summary: Summary = "median"
    scale: float = 1.0
    warmup: int = 1  # points that `steady` always leaves out
    tolerance: float = 0.05
    floor: float = 0.0  # a difference this small never counts
    min: float | None = None
    max: float | None = None
    curve: bool = False  # compare with the baseline at every step, not only in summary
    required: bool = True

    def allowance(self, baseline: float) -> float:
        """How far from the baseline a value may be."""
        # The small term keeps a value that is exactly at the tolerance inside it.
        return (self.tolerance + 1e-9) * abs(baseline) + self.floor
