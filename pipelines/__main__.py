"""`python -m pipelines`: how a submitted job starts the code that it was sent."""

from pipelines.cli import main

main()
