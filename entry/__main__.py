"""`python -m muster.entry` is the `muster` command."""

from muster.entry.cli import main

if __name__ == "__main__":
    main()
