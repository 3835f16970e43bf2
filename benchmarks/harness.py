"""What the benchmark scripts share: options, timing, tables and the reference data."""

import argparse
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def has_data(what):
    """Are the public reference data at hand? Licences keep them out of the repository."""
    if not DATA.is_dir():
        print(f"\nSkipped {what}: the reference data are not in ../shared/data.")
    return DATA.is_dir()


def options(description, sections=()):
    """``--quick``, and the sections to run (all by default)."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="small sizes, only to check that it runs")
    parser.add_argument("sections", nargs="*", default=list(sections), help=f"any of {', '.join(sections)}")
    return parser.parse_args()


def run_sections(description, sections):
    """Run those of ``sections``, functions of ``quick`` by name, that the command line chooses."""
    chosen = options(description, sections)
    for name in chosen.sections:
        sections[name](chosen.quick)


def timed(function, *args, **kwargs):
    """The result and the wall time in seconds."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start


def measured(function):
    """The result, the seconds, and how far the process's own memory rose meanwhile, in GB."""

    def used():
        memory = psutil.Process().memory_info()
        return memory.rss - getattr(memory, "shared", 0)  # pages of a mapped file are the system's cache

    def watch():
        while not done.wait(0.01):
            levels.append(used())

    levels, done = [used()], threading.Event()
    (watcher := threading.Thread(target=watch)).start()
    try:
        result, seconds = timed(function)
    finally:
        done.set()
        watcher.join()
    return result, seconds, (max(*levels, used()) - levels[0]) / 1e9


def best_time(function, repeats=5):
    return min(timed(function)[1] for _ in range(repeats))


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def print_table(title, rows):
    """Print a list of dicts as a Markdown table."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for row in rows:
        cells = (f"{v:.4g}" if isinstance(v := row.get(key, ""), float) else str(v) for key in columns)
        print(f"| {' | '.join(cells)} |", flush=True)


def fresh(function, *args):
    """``function(*args)`` in a new process, so that nothing is compiled or cached yet."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()
