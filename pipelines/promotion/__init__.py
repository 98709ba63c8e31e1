"""The gate, the champion alias with its history, and release/."""
