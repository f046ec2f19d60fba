"""`python -m treadle`, which is also how torchrun starts it."""

from treadle.cli import main

main()
