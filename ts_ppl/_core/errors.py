"""The errors and the warning that ts_ppl raises.

Each names ``ts_ppl`` as its module, so that a traceback shows the name by which to catch it.
"""


class ModelError(ValueError):
    """The model cannot serve the requested method. The message names the site, the cause and the remedy."""

    __module__ = "ts_ppl"


class DataError(ValueError):
    """The data cannot be used. The message names the site, the cause and the remedy."""

    __module__ = "ts_ppl"


class FitError(RuntimeError):
    """A solver or a training run failed. The message names the cause and the setting to change."""

    __module__ = "ts_ppl"


class ReliabilityWarning(UserWarning):
    """A result was returned, but a diagnostic says that it may be wrong."""

    __module__ = "ts_ppl"
