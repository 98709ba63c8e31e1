"""The error that users are meant to read."""


class InputError(Exception):
    """A fault in a file or setting. The message is one line that names it and the cause."""
