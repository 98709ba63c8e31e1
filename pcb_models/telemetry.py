"""Turns off the usage reports of the libraries that we use.

Each library reads its variable once, as it starts. So `pcb_models` and `pipelines` both do this
when they are imported, and every process that they start inherits it.
"""

import os

OPT_OUTS = {
    "ORT_DISABLE_TELEMETRY": "1",  # its function for this comes too late, and keeps the device id
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DVC_NO_ANALYTICS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def opt_out() -> None:
    """A value that the user has set stays."""
    for name, value in OPT_OUTS.items():
        os.environ[name] = os.environ.get(name) or value
