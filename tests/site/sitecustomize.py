"""Shortens the garbage collections of each process that a test starts."""

import atexit
import gc
import os

gc.set_threshold(50_000)
if "TEST_FULL_SHUTDOWN" not in os.environ:
    atexit.register(gc.freeze)  # Shutdown otherwise traverses the whole heap several times.
