"""Ten trials of examples/sweep.py in one process, each with its own learning rate, as in Optuna."""

import runpy
import sys
from pathlib import Path

import numpy as np
import timing

run_trial = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "sweep.py"))["run_trial"]
with timing.time_block() as results:
    rates = np.geomspace(1e-4, 3e-3, 2 if "--toy" in sys.argv else 10)
    results += [run_trial(float(rate)) for rate in rates]
