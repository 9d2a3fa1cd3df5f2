"""A third party's package: one working plugin, and two that are broken."""

import os

from mpirun_kit.plugin import Allocation, Detection, Host, Launcher, Line, Route, Scheduler, hookimpl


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


class Roster(Scheduler):
    """A batch system whose jobs have ROSTER=host:cpus,... and ROSTER_END."""

    name = "roster"
    job_variables = ("ROSTER",)

    def read(self, environ):
        if "ROSTER" not in environ:
            return None
        pairs = (entry.split(":") for entry in environ["ROSTER"].split(","))
        return Allocation(self.name, tuple(Host(name, int(cpus)) for name, cpus in pairs), "the roster")

    def end_time(self, environ):
        return float(environ.get("ROSTER_END", 0)) or None

    def route(self, facts, hosts, overlap):
        return Route(remote_shell=f'#!/bin/sh\nexec {facts.environ["ROSTER_SHELL"]} "$@"\n')


@hookimpl(specname="mpirun_kit_schedulers")
def under_another_name():
    return [Roster()]
