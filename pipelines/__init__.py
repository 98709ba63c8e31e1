"""The orchestration: data sets, DVC stages, Ray, MLflow and the command line."""

from pcb_models.telemetry import opt_out

opt_out()
