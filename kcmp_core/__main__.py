"""`python -m kcmp_core` is the `kcmp` command."""

from .cli.main import main

main()
