"""One case, which each tool runs in turn, as a row of a table."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from measure import Timed
from tools import Bazel, Ccache, Forge, Ninja, Tool

COLUMNS = [tool.name for tool in (Ninja, Ccache, Bazel, Forge)]


@dataclass
class Field:
    """Who takes part, and how often."""

    without: Sequence[str] = ()
    cold_rounds: int = 3

    def has(self, name: str) -> bool:
        return name not in self.without


@dataclass
class Race:
    name: str
    runs: dict[str, list[Timed]] = field(default_factory=dict)

    def alternate(self, rounds: int, tools: Sequence[Tool], step: Callable[[Tool], Timed]) -> "Race":
        for _ in range(rounds):
            for tool in tools:
                self.runs.setdefault(tool.name, []).append(step(tool))
        return self

    def median(self, tool: str = Forge.name) -> float:
        return statistics.median(run.seconds for run in self.runs[tool])

    def cell(self, tool: str) -> str:
        """A ratio is to the first tool that has run."""
        first = next(name for name in COLUMNS if name in self.runs)
        if tool not in self.runs:
            return ""
        time = f"{self.median(tool):.3g} s" if self.median(tool) < 100 else f"{self.median(tool):.0f} s"
        if tool == first:
            return time
        ratios = [own.seconds / base.seconds for own, base in zip(self.runs[tool], self.runs[first], strict=False)]
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
        return f"{time}, {self.median(tool) / self.median(first):.2f}×{spread}"

    def row(self) -> str:
        peak = max(run.peak_megabytes for run in self.runs[Forge.name])
        return "| " + " | ".join([self.name, *map(self.cell, COLUMNS), f"{peak:.0f} MB" if peak else ""]) + " |"
