import sys

from optgen.cli import main

sys.exit(main())
