"""Detectors, their training loop and their runtime. Knows nothing of Ray, MLflow or DVC."""
