"""A measure of work that, unlike time, is the same on every machine."""

import cProfile


def calls_in(function, *arguments):
    profile = cProfile.Profile()
    profile.runcall(function, *arguments)
    return sum(entry.callcount for entry in profile.getstats())
