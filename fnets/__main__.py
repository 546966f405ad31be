import sys

from fnets._cli import main

sys.exit(main())
