import sys

from flashmlp.cli import main

sys.exit(main())
