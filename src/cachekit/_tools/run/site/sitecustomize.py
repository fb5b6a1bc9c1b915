"""The startup hook of `cachekit run`. The interpreter that imports it may not have cachekit."""

import importlib.util
import os
import sys

sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
_this_module = sys.modules.pop(__name__)
try:
    if importlib.util.find_spec(__name__):  # The module that this one shadows.
        importlib.import_module(__name__)
finally:
    sys.modules.setdefault(__name__, _this_module)
    if "_CACHEKIT_RUN" in os.environ and importlib.util.find_spec("cachekit"):
        importlib.import_module("cachekit._tools.run.startup").initialize_process()
