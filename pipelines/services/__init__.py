"""The only code that imports Ray, MLflow, DVC or boto3."""

import os

# Each library reads these as it is imported, and this file runs before any of them is.
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")


def on_cluster() -> bool:
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


if not on_cluster():
    # Despite its name this holds on Linux too: 0 keeps every Ray process on the loopback address.
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
