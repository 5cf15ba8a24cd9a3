"""Runs one trial: ``python -m benchmarks.compare.contenders MODULE JOB SETTINGS``."""

import importlib
import json
import os
import sys

from benchmarks.compare.trial import Trial

module, job, settings = sys.argv[1:]
trial = Trial(**json.loads(settings))
getattr(importlib.import_module(f"{__package__}.{module}"), job)(trial)
print(json.dumps(trial.figures), flush=True)
# Some peers take seconds to stop their polling threads, and that is not what is measured.
os._exit(0)
