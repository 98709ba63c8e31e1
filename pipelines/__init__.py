"""The orchestration: data sets, DVC stages, Ray, MLflow and the command line."""
