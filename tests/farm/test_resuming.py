"""Edits between runs that a stored result must not outlive, and settings that must not pass in silence."""

import os
from pathlib import Path

import pytest

from mpirun_kit import InvalidRunArgument, InvalidValue, MpirunKitWarning, TaskFailed, Watch, exe
from mpirun_kit.farm import Farm


def test_a_parameter_that_is_changed_and_changed_back():
    for value in ("10", "20", "10"):
        with Farm(state="state") as farm:
            model = farm.add(exe("echo")[value] > "out")
            assert farm.add(Path("out").read_text, after=[model]).result() == value + "\n"


def test_a_change_of_directory_is_an_input(tmp_path):
    for case in "AB":
        os.chdir(tmp_path)
        os.mkdir(case)
        with Farm(state="state") as farm:
            os.chdir(case)
            farm.add(exe("touch")["out"]).result()
            seen = farm.submit(os.getcwd).result(), next(farm.map(os.path.abspath, ["."]))
        assert (*seen, os.listdir()) == (os.getcwd(), os.getcwd(), ["out"])


EDITED = """
    import functools
    from mpirun_kit.farm import Farm
    class Model:
        _DT = {0}
        def run(self):
            return self._DT
    def marked():
        return marked.value
    marked.value = {0}
    @functools.cache
    def deep(n):
        return deep(n - 1) if n else {0}
    def counted(work):
        open("ran", "a").write(".")
        return work()
    with Farm(state="state") as farm:
        print(*(farm.submit(counted, work).result() for work in (Model().run, marked, lambda: deep(3))))
"""


def test_private_constants_attributes_and_cached_functions_are_code(kit):
    assert [kit.script(EDITED.format(value)).stdout for value in (1, 2, 2)] == ["1 1 1\n", "2 2 2\n", "2 2 2\n"]
    assert Path("ran").read_text() == "." * 6


WRAPPED = """
    import functools, math
    from mpirun_kit.farm import Farm, status
    class Cached:
        @functools.cache
        def step(self):
            return {0}
    class Lazy:
        @functools.cached_property
        def step(self):
            return {0}
    class Partial:
        step = functools.partialmethod(lambda self, step: step, {0})
    class Scaled:
        step = property(lambda self: self.value, lambda self, value: vars(self).update(value=value * {0}))
    def scaled():
        model = Scaled()
        model.step = 1
        return model.step
    def helper():
        return {0}
    @functools.wraps(math.sqrt)
    def wrapped():
        return helper()
    with Farm(state="state") as farm:
        calls = lambda: Cached().step(), lambda: Lazy().step, lambda: Partial().step(), scaled, wrapped
        print(*[farm.submit(call).result() for call in calls])
    print(status("state")["reused"])
"""


def test_wrapped_methods_and_functions_are_code(kit):
    printed = [kit.script(WRAPPED.format(value)).stdout for value in (1, 2, 2)]
    assert printed == ["1 1 1 1 1\n0\n", "2 2 2 2 2\n0\n", "2 2 2 2 2\n5\n"]


def test_a_later_change_of_the_environment_is_named(monkeypatch):
    with Farm() as farm:
        farm.submit(abs, 1)
        monkeypatch.setenv("DT", "2")
        with pytest.warns(MpirunKitWarning, match="DT changed"):
            farm.add(exe("true"))


def test_slips_are_refused_with_the_cure():
    watch = Watch(60)
    with Farm() as farm:
        with pytest.raises(InvalidValue, match="partial"):
            farm.add(max, [1, -3], key=abs)
        with pytest.raises(InvalidRunArgument, match=r"to add\(\)"):
            farm.submit(exe("true"))
        with pytest.raises(TaskFailed, match="add_child"):
            farm.submit(lambda: farm.submit(abs, 1)).result()
        with pytest.raises(InvalidValue, match="in the script"):
            farm.add(Watch.pause, watch, watch=watch).result()


def test_a_map_of_mixed_items_repeats_only_those_that_changed():
    def noted(item):
        with open("ran", "a") as file:
            print(item, file=file)
        return item

    first = [number if number % 3 else [number] for number in range(40)]
    second = [*first[:20], [20], 21, *first[22:]]
    for items in (first, iter(second)):
        Path("ran").write_text("")
        with Farm(state="state") as farm:
            results = list(farm.map(noted, items))
    assert results == second
    assert sorted(Path("ran").read_text().split()) == ["21", "[20]"]
