"""The results of the CPU benchmark, and their JSON file."""

import json
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed.harness.cases import HELD_OUT_CASES, MAIN_CASES, SMOKE_CASES, BenchmarkCase
from benchmarks.speed.harness.settings import SETTINGS
from benchmarks.speed.harness.workers import Measurements
from jaxsr._utils.files import write_atomically


@dataclass(frozen=True)
class CaseResult:
    """The measurements of one case, by setting name."""

    case: BenchmarkCase
    measurements: dict[str, Measurements]

    @property
    def has_failed(self) -> bool:
        """Whether jaxsr or PyTorch failed. An inference runtime may lack an operation."""
        return any(
            "error" in measurements and SETTINGS[name].library != "runtime"
            for name, measurements in self.measurements.items()
        )

    def get_seconds_by_setting(self, library: str) -> dict[str, float]:
        """Returns the median time of each setting of `library` that was timed without an error."""
        seconds = {}
        for name, measurements in self.measurements.items():
            is_valid = "seconds" in measurements and "error" not in measurements
            if is_valid and SETTINGS[name].library == library:
                seconds[name] = measurements["seconds"]
        return seconds

    def find_fastest_setting(self, library: str) -> str | None:
        """Returns the name of the fastest setting of `library`, if any was timed."""
        seconds = self.get_seconds_by_setting(library)
        return min(seconds, key=lambda name: seconds[name], default=None)

    def compute_speedup(self, library: str) -> float | None:
        """Returns jaxsr's speed-up over the fastest setting of `library`, if both were timed."""
        jax_seconds = self.get_seconds_by_setting("jax").values()
        peer_seconds = self.get_seconds_by_setting(library).values()
        if not jax_seconds or not peer_seconds:
            return None
        return min(peer_seconds) / min(jax_seconds)


def read_results(path: Path) -> dict[str, CaseResult]:
    """Returns the saved results of the CPU's cases by name, in the order of their definitions."""
    saved = json.loads(path.read_text()) if path.exists() else {}
    cases = MAIN_CASES + HELD_OUT_CASES + SMOKE_CASES
    return {case.name: CaseResult(case, saved[case.name]) for case in cases if case.name in saved}


def write_results(path: Path, results: dict[str, CaseResult]) -> None:
    """Writes `results` as a JSON object with one line per case."""
    lines = [
        f"{json.dumps(name)}: {json.dumps(result.measurements)}" for name, result in results.items()
    ]
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    write_atomically(path, text.encode())
