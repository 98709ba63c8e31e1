"""Turning an error into one line for the user."""

import re

from pydantic import ValidationError

from pcb_models.errors import InputError


def is_for_users(error: Exception) -> bool:
    """Bad input, a full disk or a server's refusal; not a fault of ours."""
    return isinstance(error, InputError | OSError) or type(error).__module__ == "mlflow.exceptions"


def without_passwords(text: str) -> str:
    return re.sub(r"://[^/\s]*@", "://", text)


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    # A union adds the names of its members to the place; only plain keys and indices are kept.
    place = ".".join(
        str(part) for part in problem["loc"] if "[" not in str(part) and "-" not in str(part)
    )
    # With a union, such as a number or "auto", each member has its own complaint.
    complaints = [
        e["msg"]
        for e in error.errors()
        if e["loc"][:-1] == problem["loc"][:-1] and e["input"] is problem["input"]
    ]
    is_union = len(place.split(".")) < len(problem["loc"])
    message = ", or ".join(complaints) if is_union else problem["msg"]
    message = message.replace("Value error, ", "").replace(", or Input should be", ", or")
    found = (
        f" (found {problem['input']!r:.60})"
        if isinstance(problem["input"], str | int | float)
        else ""
    )
    return f"{place}: {message}{found}" if place else message
