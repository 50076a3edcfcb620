"""Prints the requirements in setup.cfg, so that the image installs them before it sees any source.

The one argument names extras, with commas between them.
"""

import configparser
import sys

setup = configparser.ConfigParser()
setup.read("setup.cfg")
extras = setup["options.extras_require"]

print(setup["options"]["install_requires"])
for name in sys.argv[1].replace(",", " ").split():
    if name not in extras:
        sys.exit(f"EXTRAS names {name!r}, but the extras in setup.cfg are: {', '.join(extras)}.")
    print(extras[name])
