"""One module per stage of dvc.yaml, each with a run function."""
