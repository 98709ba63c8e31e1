"""Detection heads. Each owns its loss and its decoder."""
