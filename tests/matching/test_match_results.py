"""Batches, bootstrap intervals, tables and plots."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from ts_ppl._core.errors import DataError, ReliabilityWarning
from ts_ppl.matching import Paired, affine, match, match_many, shift

START = {"gain": 1.0, "offset": 0.0}
XS, ZS = np.random.default_rng(0).gamma(3, size=(2, 4, 200))


@pytest.mark.parametrize("method", ["correlation", "adversarial", "moments", "huber"])
def test_a_batch_equals_its_single_problems(method):
    x = 500 + XS * [[1], [2], [3], [4]]
    batch = match_many(x, ZS, affine, START, method=method)
    for row in range(4):
        assert batch[row].params == pytest.approx(match(x[row], ZS[row], affine, START, method=method).params)


def test_ragged_groups_keep_their_labels_and_order():
    samples = {"b": XS[0] + 1, "a": XS[1, :150] + 20, "c": XS[2] + 300}
    frame = pd.concat(pd.DataFrame({"site": label, "value": values}) for label, values in samples.items())
    from_groups = match_many(frame.groupby("site", sort=False)["value"], ZS[0], shift, 0.0)
    from_mappings = match_many(samples, dict.fromkeys("abc", ZS[0]), shift, 0.0)
    assert from_groups.labels == from_mappings.labels == ["b", "a", "c"]
    np.testing.assert_array_equal(from_groups.params, from_mappings.params)
    np.testing.assert_allclose(from_groups.params, [1, 20, 300], atol=0.5)
    table = from_groups.to_pandas(0.9, num_resamples=20)
    assert list(table.label) == ["b", "a", "c"]
    assert ((table.low < table.estimate) & (table.estimate < table.high)).all()


def test_a_batch_names_its_bad_problems():
    with pytest.raises(DataError, match=r"x\['bad'\]"):
        match_many({"good": XS[0], "bad": [1, np.nan]}, ZS[0], shift, 0.0)
    with pytest.raises(DataError, match="4 problems but z holds 3"):
        match_many(XS, ZS[:3], shift, 0.0)
    with pytest.raises(DataError, match="no sample for"):
        match_many({"a": XS[0]}, {"b": ZS[0]}, shift, 0.0)
    with pytest.raises(DataError, match="use match"):
        match_many(XS[0], ZS[0], shift, 0.0)
    with pytest.warns(ReliabilityWarning, match="1 of 2 problems, first 'wide'"):
        result = match_many({"fine": XS[0], "wide": 9 * XS[1]}, ZS[0], shift, 0.0)
    assert list(result.status) == ["ok", "mismatch"]


@pytest.mark.slow
def test_the_bootstrap_varies_every_sample():
    x, z, w = XS[0] + XS[1], ZS[0], ZS[1, :12]
    draws = match(x, z, shift, 0.0, noise=w, method="moments").bootstrap(600)
    assert draws.std() == pytest.approx(np.sqrt(sum(v.var() / len(v) for v in (x, z, w))), rel=0.1)


def test_the_bootstrap_keeps_pairs_together():
    z, w = 10 * ZS[1] + ZS[0], 10 * ZS[1]
    result = match(XS[0], z, lambda z, w, offset: z - w + offset, 0.0, noise=Paired(w), method="moments")
    assert result.bootstrap(600).std() == pytest.approx(np.sqrt((XS[0].var() + ZS[0].var()) / 200), rel=0.1)


def test_the_default_interval_is_about_as_wide_as_the_gaussian_bound():
    x, z = np.random.default_rng(1).normal(size=(2, 200))
    result = match(x + 500, z, affine, START)
    low, high = result.interval(0.9, num_resamples=300)["offset"]
    assert low < 500 < high
    assert high - low == pytest.approx(2 * 1.645 * np.sqrt(2 / 200), rel=0.25)
    assert result.interval(num_resamples=9, seed=1) != result.interval(num_resamples=9, seed=2)
    with pytest.raises(ValueError, match="between 0 and 1"):
        result.interval(90)


def test_a_result_prints_its_estimates_and_status():
    single, many = match(XS[0], ZS[0], affine, START), match_many({"<a>": XS[0]}, ZS[0], affine, START)
    assert repr(single).startswith("Match: ok")
    assert f"{single.params['gain']:.6g}" in repr(single)
    assert "1 ok" in repr(many)
    assert "&lt;a&gt;" in many._repr_html_()


def test_a_result_survives_pickling():
    result = match(XS[0], ZS[0], affine, START)
    assert pickle.loads(pickle.dumps(result)).interval(num_resamples=5) == result.interval(num_resamples=5)


def test_the_plot_shows_both_stages_and_keeps_names_as_text():
    name = r"cost in $\bad{$"
    x = pd.DataFrame({name: XS[0] + 500, "b": XS[1]})
    figure = match(x, ZS[:2].T, shift, np.zeros(2)).plot()
    figure.canvas.draw()
    before, after = figure.axes[:2]
    assert after.get_xlabel() == name
    assert before.get_xlim()[0] < 10 < 490 < after.get_xlim()[0]
    plt.close(figure)
