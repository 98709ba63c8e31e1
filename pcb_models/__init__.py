"""Detectors, their training loop and their runtime. Knows nothing of Ray, MLflow or DVC."""

from pcb_models.telemetry import opt_out

opt_out()
