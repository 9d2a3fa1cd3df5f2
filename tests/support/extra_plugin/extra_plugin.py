"""A third party's package: one working plugin, and two that are broken."""

import os

from mpirun_kit.plugin import Detection, Launcher, Line, hookimpl


class Repeat(Launcher):
    name = "repeat"
    command = "sh"

    def detect(self, facts):
        return Detection(float(facts.environ.get("REPEAT_SCORE", 0)), "REPEAT_SCORE says so", next(facts.find("sh")))

    def render(self, request):
        line, [group] = Line(request), request.layout.groups
        line.option("-c", 'for _ in $(seq "$0"); do "$@"; done', group.ranks, why="one rank after another")
        line.program(group)
        return line


class Rival(Repeat):
    name = "rival"

    def detect(self, facts):
        return Detection(float(facts.environ.get("RIVAL_SCORE", 0)), "RIVAL_SCORE says so")


@hookimpl
def mpirun_kit_launchers():
    return [Repeat(), Rival()]


@hookimpl
def mpirun_kit_site_folders():
    return [os.path.abspath("plugin_sites")]


class Misspelt:
    @staticmethod
    @hookimpl
    def mpirun_kit_lanchers():
        return []
