"""Runs the rest of the command line on the mock driver."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import mock_cuda_driver

with tempfile.TemporaryDirectory() as directory:
    variables = mock_cuda_driver.build_driver(Path(directory))
    sys.exit(subprocess.call(sys.argv[1:], env=os.environ | variables))
