"""Plays one half of one scenario. The runner starts it as: play.py FILE NAME ROLE DIRECTORY."""

import sys

from support.constants import ACCELERATED
from support.half import Half
from support.loading import load, stated_ends

if __name__ == "__main__":
    path, name, role, directory = sys.argv[1:]
    half, scenario = Half(role, directory), load(path)[name]
    probing = ACCELERATED in stated_ends(scenario)
    sys.exit(half.guarded(getattr(scenario, role), half) or half.guarded(half.finish, probing))
