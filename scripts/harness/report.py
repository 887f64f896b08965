"""The benchmark's rounds as a Markdown table, or as JSON."""

import json
import os
import platform
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from harness.runners import SECOND_START_SECONDS, Measurements


@dataclass
class Result:
    """The measurements of one runner in one case."""

    rounds: list[Measurements] = field(default_factory=list)
    error: str | None = None

    def get_values(self, name: str) -> list[float]:
        """Returns one measurement for each round, or an empty list if any round failed."""
        return [] if self.error else [r[name] for r in self.rounds if r.get(name) is not None]

    def get_speeds(self, time_key: str = "seconds") -> list[float]:
        return self.get_values("images_per_second") or [
            1 / seconds for seconds in self.get_values(time_key)
        ]


# By case, then by runner: "baton" or an execution mode of the reference.
Results = dict[str, dict[str, Result]]

# Other times that a runner may report. If it does not, the row shows its total time.
EXTRA_ROWS = {
    "seconds_without_start_up": "reference without start-up",
    SECOND_START_SECONDS: "second start",
}


def describe_hardware(results: Results) -> str:
    info = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*:\s*(.+)$", info, re.MULTILINE)
    parts = [f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"]
    parts += [flag for flag in ("avx512_bf16", "amx_bf16") if flag in info]
    rounds = [
        r for runners in results.values() for runner in runners.values() for r in runner.rounds
    ]
    parts += sorted({r["device"] for r in rounds if r.get("peak_device_memory_mb") is not None})
    return ", ".join(parts)


def write_json(path: Path, results: Results, overrides: tuple[str, ...]) -> None:
    cases = {name: {s: asdict(r) for s, r in runners.items()} for name, runners in results.items()}
    record = {"hardware": describe_hardware(results), "overrides": overrides, "cases": cases}
    path.write_text(json.dumps(record, indent=2) + "\n")


def format_table(results: Results) -> str:
    runners = list(dict.fromkeys(runner for case in results.values() for runner in case))
    rows = [
        ["Case", *runners, "Baton / plain", "Baton / fastest tuned"],
        ["---"] * (len(runners) + 3),
    ]
    for name, case in results.items():
        cells = [_format_cell(case.get(runner, Result())) for runner in runners]
        rows.append([name, *cells, *_format_ratios(case, "seconds")])
        for time_key, title in EXTRA_ROWS.items():
            if any(result.get_values(time_key) for result in case.values()):
                times = (
                    case[runner].get_values(time_key) or case[runner].get_values("seconds")
                    for runner in runners
                )
                cells = [f"{median(seconds):.3g} s" if seconds else "-" for seconds in times]
                rows.append([f"{name}, {title}", *cells, *_format_ratios(case, time_key)])
    return "\n".join(
        [
            *(f"| {' | '.join(row)} |" for row in rows),
            "",
            "Median speed or wall time, then peak memory. A ratio is how many times faster Baton",
            "was: the median over the rounds, then the minimum and the maximum.",
            f"Hardware: {describe_hardware(results)}.",
        ]
    )


def _format_cell(result: Result) -> str:
    if not result.get_speeds():
        return "failed" if result.error else "-"
    if speeds := result.get_values("images_per_second"):
        text = f"{median(speeds):.1f} images/s"
    else:
        text = f"{median(result.get_values('seconds')):.3g} s"
    text += f", {max(result.get_values('peak_memory_mb')):.0f} MB"
    if device_memory_mb := result.get_values("peak_device_memory_mb"):
        text += f" + {max(device_memory_mb):.0f} MB on the GPU"
    return text


def _format_ratios(case: dict[str, Result], time_key: str) -> list[str]:
    baton_speeds = case["baton"].get_speeds(time_key) or case["baton"].get_speeds()
    reference_speeds = {
        execution_mode: case[execution_mode].get_speeds(time_key)
        for execution_mode in case
        if execution_mode != "baton"
    }

    def format_ratio(execution_mode: str) -> str:
        if not baton_speeds or not reference_speeds.get(execution_mode):
            return "-"
        # Paired by round, so that temporary machine load cancels out.
        ratios = [
            a / b for a, b in zip(baton_speeds, reference_speeds[execution_mode], strict=False)
        ]
        return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"

    tuned = {
        execution_mode: median(speeds)
        for execution_mode, speeds in reference_speeds.items()
        if speeds and execution_mode != "plain"
    }
    if not tuned or not baton_speeds:
        return [format_ratio("plain"), "-"]
    fastest = max(tuned, key=tuned.__getitem__)
    return [format_ratio("plain"), f"{format_ratio(fastest)}, {fastest}"]
