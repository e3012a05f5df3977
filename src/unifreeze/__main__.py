"""`python -m unifreeze`"""

import sys

from unifreeze.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
