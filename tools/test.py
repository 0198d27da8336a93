"""`vstain test` as a script: evaluate a run on its test split."""

import sys

from vstain.cli import main

if __name__ == "__main__":
    main(["test", *sys.argv[1:]])
