"""Prints each result as it arrives, and appends it to the files of the output directory."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

Status = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Result:
    part: str
    check: str
    status: Status
    seconds: float
    # The check's measurements, or why it failed or was skipped.
    details: str


class ResultWriter:
    """Writes results.jsonl, report.txt (what is printed) and failures.log."""

    def __init__(self, output_directory: Path) -> None:
        output_directory.mkdir(parents=True, exist_ok=True)
        self.output_directory = output_directory
        self.results: list[Result] = []

    def write_result(self, result: Result, program_output: str = "") -> None:
        self.results.append(result)
        self._append_line("results.jsonl", json.dumps(asdict(result)))
        title = f"{result.part}: {result.check} ({result.seconds:.0f} s)"
        if result.status == "failed":
            self._append_line("failures.log", f"=== {title}\n{program_output}\n{result.details}\n")
        separator = "\n" if "\n" in result.details else "  "
        self.print_line(f"{result.status.upper():8}{title}{separator}{result.details}")

    def print_line(self, line: str) -> None:
        print(line, flush=True)
        self._append_line("report.txt", line)

    def _append_line(self, file_name: str, line: str) -> None:
        with (self.output_directory / file_name).open("a") as file:
            print(line, file=file)
