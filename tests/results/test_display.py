import numpy as np
import pandas as pd

from ts_ppl.results.display import Printout, parameter_table


def test_a_table_has_a_row_per_parameter_or_per_data_set():
    one = parameter_table({"mean": {"a": 1.0, "b": np.array([2.0, 3.0])}}, status="ok")
    assert one.to_dict("list") == {"mean": [1, 2, 3], "status": ["ok"] * 3}
    assert list(one.index) == ["a", "b[0]", "b[1]"]
    statistics = {"mean": {"status": np.ones(2)}, "sd": {"status": np.zeros(2)}}
    many = parameter_table(statistics, pd.Index(["x", "y"]), status=["ok", "invalid"])
    assert list(many.columns) == ["status", "status_sd", "status"]


def test_every_part_of_a_printout_is_shown_as_text():
    table = pd.DataFrame({"<i>": [1 / 3]}, index=["<i>"])
    printout = Printout("<i>\nsecond", table, facts={"<i>": "<i>"}, caption="<i>", digits=2)
    assert printout.text().count("<i>") == printout.html().count("&lt;i&gt;") == 6
    assert printout.text().endswith("0.33")
