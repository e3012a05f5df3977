"""`python -m unifreeze`"""

import sys

from unifreeze_command import main

if __name__ == "__main__":
    sys.exit(main())
