"""Runs a statement, and presses Ctrl-C when any thread first calls a function.

python interrupt_at.py FILE:FUNCTION STATEMENT ARGUMENTS...
"""

import os
import signal
import sys
import threading

(file, function), statement = sys.argv[1].split(":"), sys.argv[2]
del sys.argv[1:3]
once = threading.Lock()


def watch(frame, event, argument):
    if frame.f_code.co_name == function and frame.f_code.co_filename.endswith(file) and once.acquire(blocking=False):
        os.killpg(0, signal.SIGINT)


if os.getpgid(0) != os.getpid():
    sys.exit("start this in a session of its own, since the signal goes to the whole process group")
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.settrace(watch)
sys.settrace(watch)
exec(statement)
