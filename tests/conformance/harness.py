"""Everything that a scenario needs, for files under `--dir` that say `from harness import *`."""

# ruff: noqa: F401, F403

import contextlib
import ctypes
import errno
import fcntl
import hashlib
import json
import os
import select
import signal
import struct
import sys
import termios
import threading
import time
from ctypes import byref, c_int, c_long, c_void_p
from select import (
    EPOLLET,
    EPOLLIN,
    EPOLLONESHOT,
    EPOLLOUT,
    EPOLLRDHUP,
    POLLERR,
    POLLHUP,
    POLLIN,
    POLLOUT,
    POLLPRI,
    POLLRDHUP,
)
from socket import *

from support.clib import *
from support.constants import *
from support.counters import *
from support.half import *
from support.loading import *
from support.processes import *
from support.readiness import *
from support.results import *
from support.sockets import *
from support.threads import *
from support.transfer import *
