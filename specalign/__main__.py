"""Runs the command line as `python -m specalign`."""

from specalign.cli.main import main

if __name__ == "__main__":
    main()
