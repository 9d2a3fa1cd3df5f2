"""produtil's observed behaviour, case by case. Where ``as_produtil`` is false, the case holds what we do instead."""

import json
import os
import warnings
from pathlib import Path

import pytest

CASES = [
    json.loads(line) for line in (Path(__file__).parents[1] / "data/produtil_cases.jsonl").read_text().splitlines()
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(case, capfd, monkeypatch):
    setup = case.get("setup", {})
    for name, text in setup.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    for name in ("USER", "LOGNAME", "KEEPME"):
        monkeypatch.setenv(name, "kept")
    names = {"os": os, "Path": Path}
    exec("from mpirun_kit import *", names)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        if "exception" in case:
            with pytest.raises(Exception, match=case.get("message")) as caught:
                eval(case["expr"], names)
            assert case["exception"] in [kind.__name__ for kind in caught.type.__mro__]
            assert "status" not in case or caught.value.returncode == case["status"]
        else:
            names["result"] = eval(case["expr"], names)
            assert json.loads(json.dumps(eval(case.get("then", "result"), names))) == case["value"]
    ours = [str(each.message) for each in warned if each.category is names["MpirunKitWarning"]]
    assert [case["warning"] in text for text in ours] == [True] if "warning" in case else not ours
    out, err = capfd.readouterr()
    assert out == case.get("stdout", "")
    assert "stderr" not in case or err == case["stderr"]
    files = {str(path): path.read_text() for path in Path().rglob("*") if path.is_file()}
    assert files == {**setup, **case.get("files", {})}
