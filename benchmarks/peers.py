"""sbi and BayesFlow behind one call. Both get ts_ppl's default summaries of the same simulations.

sbi: NPE with its default flow and training settings; the estimate is the mean of 2,000 posterior draws.
BayesFlow: the point network with a mean score, 50 epochs in batches of 128, on JAX.
"""

import contextlib
import io
import os
import tempfile

import numpy as np
from harness import timed

from ts_ppl.regressors.columns import Scaler
from ts_ppl.two_stage.examples import Collector
from ts_ppl.two_stage.first_stage import FirstStage
from ts_ppl.two_stage.sources import ModelSource, SimulationPlan


def _sbi(inputs, targets, quick):
    import torch
    from sbi.inference import NPE

    def fit():
        torch.manual_seed(0)
        trainer = NPE(show_progress_bars=False)
        trainer.append_simulations(torch.as_tensor(targets), torch.as_tensor(inputs))
        return trainer.train(**({"max_num_epochs": 2} if quick else {}))

    def predict(flow, rows):
        with torch.no_grad():
            parts = [
                flow.sample((2000,), condition=torch.as_tensor(rows[i : i + 20]))
                for i in range(0, len(rows), 20)
            ]
        return torch.cat([part.mean(0) for part in parts]).numpy()

    return fit, predict


def bayesflow_fit(network, inputs, targets, quick, batch_size=128):
    """A function that trains ``network(bayesflow.networks)``, and gives the workflow."""
    os.environ["KERAS_BACKEND"] = "jax"
    import bayesflow as bf
    import keras

    def fit():
        keras.utils.set_random_seed(0)
        workflow = bf.BasicWorkflow(
            inference_network=network(bf.networks),
            inference_variables=["theta"],
            inference_conditions=["x"],
            standardize="all",
        )
        workflow.fit_offline(
            {"theta": targets, "x": inputs}, epochs=2 if quick else 50, batch_size=batch_size, verbose=0
        )
        return workflow

    return fit


def _bayesflow(inputs, targets, quick):
    fit = bayesflow_fit(lambda networks: networks.PointNetwork(points="mean"), inputs, targets, quick)

    def predict(workflow, rows):
        return np.asarray(workflow.estimate(conditions={"x": rows})["theta"]["mean"]).reshape(len(rows), -1)

    return fit, predict


def train_peer(name, problem, count, quick=False):
    """A function from stacked data to flat estimates, and the training time without simulation or imports."""
    source = ModelSource(problem, SimulationPlan(0))
    first_stage = FirstStage.of(None, source.context())
    examples = Collector(source, first_stage).examples(count)
    scaler = Scaler.fit(examples.inputs.core)
    make = {"sbi": _sbi, "BayesFlow": _bayesflow}[name]
    fit, predict = make(scaler.squashed(examples.inputs.core), examples.targets.astype(np.float32), quick)
    with (
        tempfile.TemporaryDirectory() as logs,
        contextlib.chdir(logs),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        fitted, seconds = timed(fit)

    def estimate(data):
        return predict(fitted, scaler.squashed(first_stage.encode(first_stage.summarise(data)).core))

    return estimate, seconds
