"""Label formats, checks, splits and generated boards."""
