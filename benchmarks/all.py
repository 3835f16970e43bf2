"""The whole benchmark, one script after another. Each script's tables also go to out/benchmarks/."""

import subprocess
import sys
from pathlib import Path

from harness import options, timed

HERE = Path(__file__).resolve().parent
SCRIPTS = [
    "weibull", "calls", "gallery", "joint", "sufficient", "zoo", "sizes", "series", "censored", "trust",
    "minimax", "posterior", "groups", "bound", "scaling", "matching_tables", "matching_speed",
    "matching_calibration",
]  # fmt: skip


def run(name, quick, record):
    """The script's exit status. Its output is shown as it comes."""
    command = [sys.executable, "-u", HERE / f"{name}.py", *["--quick"] * quick]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as script:
        for line in script.stdout:
            print(line, end="", flush=True)
            record.write(line)
    return script.returncode


if __name__ == "__main__":
    chosen, failed = options(__doc__, SCRIPTS), []
    (folder := HERE.parent / "out" / "benchmarks").mkdir(parents=True, exist_ok=True)
    for name in chosen.sections:
        print(f"\n## {name}", flush=True)
        with (folder / f"{name}.md").open("w", encoding="utf-8") as record:
            status, seconds = timed(run, name, chosen.quick, record)
        print(f"\n{name} {'FAILED after' if status else 'took'} {seconds:.0f} s", flush=True)
        failed += [name] * bool(status)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
