"""The services that a team shares, started without Docker."""
