"""A training run, from the request to its result, on this machine or on a cluster."""
