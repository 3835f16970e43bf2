"""The progress bar for long work."""

from tqdm.auto import tqdm


def progress(description: str, total: int, unit: str) -> tqdm:
    """A bar that appears after a second, only in a terminal or a notebook, and clears itself."""
    return tqdm(desc=description, total=total, unit=f" {unit}", delay=1.0, leave=False, disable=None)
