"""Methods that use the likelihood: weighted draws, NUTS and maximum likelihood."""

from ts_ppl.inference.maximum import mle
from ts_ppl.inference.result import Posterior
from ts_ppl.inference.routes import nuts, posterior, weighted

__all__ = ["Posterior", "mle", "nuts", "posterior", "weighted"]
