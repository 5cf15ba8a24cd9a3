"""The Grafana dashboards and the Prometheus alerts. `make dashboards` writes them out."""

import json
from pathlib import Path

from dashboards import alerts, models, one_run, replay, retention, runs

ROOT = Path(__file__).parent.parent


def generate() -> dict[Path, str]:
    """The text of each generated file."""
    files = {ROOT / "collector" / "alerts.yaml": alerts.render()}
    for module in (runs, one_run, replay, retention, models):
        name = module.__name__.rpartition(".")[2].replace("_", "-")
        text = json.dumps(module.build(), indent=2, sort_keys=True)
        files[ROOT / "dashboards" / "json" / f"{name}.json"] = text + "\n"
    return files
