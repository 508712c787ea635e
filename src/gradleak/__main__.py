"""`python -m gradleak`."""

import sys

from gradleak.cli import main

if __name__ == "__main__":
    sys.exit(main())
