"""`python -m corelet.cli`."""

from .main import main

main(prog_name="corelet")
