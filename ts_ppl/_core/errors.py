"""The errors and the warning that ts_ppl raises."""


class ModelError(ValueError):
    """The model cannot serve the requested method. The message names the site, the cause and the remedy."""


class DataError(ValueError):
    """The data cannot be used. The message names the site, the cause and the remedy."""


class FitError(RuntimeError):
    """A solver or a training run failed. The message names the cause and the setting to change."""


class ReliabilityWarning(UserWarning):
    """A result was returned, but a diagnostic says that it may be wrong."""
