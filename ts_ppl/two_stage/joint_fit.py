"""What ``joint=True`` adds to an estimator."""

from dataclasses import dataclass

from ts_ppl.regressors.density.conditional import ConditionalDensity
from ts_ppl.regressors.density.coverage import Coverage
from ts_ppl.two_stage.parameters import Parameters


@dataclass(frozen=True, eq=False)
class JointFit:
    """A density and its held-out coverage: first for the whole prior, then for each local fit."""

    parameters: Parameters
    densities: tuple[ConditionalDensity, ...]
    coverages: tuple[Coverage, ...]

    @property
    def description(self) -> str:
        coverage, derived = self.coverages[0], ", ".join(self.parameters.derived)
        covered = coverage.counts @ coverage.covered[:, 1] / coverage.counts.sum()
        computed = f"; computes {derived} from its draws" if derived else ""
        return f"90% regions hold {covered:.0%} of the held-out truths{computed}"
