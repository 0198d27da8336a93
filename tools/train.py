"""`vstain train` as a script, for a checkout and for torchrun."""

import sys

from vstain.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
