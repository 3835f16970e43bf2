"""The normalising flows of sbi and BayesFlow behind one call. Both get the raw simulated data.

sbi: NPE with a spline flow and its default training. BayesFlow: its default coupling flow on JAX, for 50
epochs in batches of 128, or 256 above 10,000 simulations. Each returns ``fit()`` and ``draw(fitted, data,
count)``, which gives an array (data sets, count, parameters).
"""

import numpy as np
from peers import bayesflow_fit


def sbi_flow(data, theta, quick):
    import torch
    from sbi.inference import NPE

    def fit():
        torch.manual_seed(0)
        trainer = NPE(density_estimator="nsf", show_progress_bars=False)
        trainer.append_simulations(torch.as_tensor(theta), torch.as_tensor(data))
        return trainer.train(**({"max_num_epochs": 2} if quick else {}))

    def draw(flow, rows, count):
        with torch.no_grad():
            parts = [flow.sample((count,), condition=part) for part in torch.as_tensor(rows).split(10)]
        return torch.cat(parts, 1).numpy().swapaxes(0, 1)

    return fit, draw


def bayesflow_flow(data, theta, quick):
    batch_size = 128 if len(data) <= 10_000 else 256
    fit = bayesflow_fit(lambda networks: networks.CouplingFlow(), data, theta, quick, batch_size)

    def draw(workflow, rows, count):
        return np.asarray(workflow.sample(conditions={"x": rows}, num_samples=count, batch_size=100)["theta"])

    return fit, draw


FLOWS = {"sbi": sbi_flow, "BayesFlow": bayesflow_flow}
