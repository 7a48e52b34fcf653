"""Plays one half of one scenario. The runner starts it as: play.py FILE NAME ROLE DIRECTORY."""

import sys

from support.half import Half
from support.loading import load

if __name__ == "__main__":
    path, name, role, directory = sys.argv[1:]
    half = Half(role, directory)
    if half.guarded(getattr(load(path)[name], role), half):
        sys.exit(1)
    half.will_end()
