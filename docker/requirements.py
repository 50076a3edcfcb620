"""Prints the requirements in setup.cfg, so that the image installs them before it sees any source.

The first argument names extras, with commas between them. After it, `--lowest` pins each to its lowest version.
"""

import configparser
import sys

setup = configparser.ConfigParser()
setup.read("setup.cfg")
extras = setup["options.extras_require"]

lines = setup["options"]["install_requires"].splitlines()
for name in sys.argv[1].replace(",", " ").split():
    if name not in extras:
        sys.exit(f"EXTRAS names {name!r}, but the extras in setup.cfg are: {', '.join(extras)}.")
    lines += extras[name].splitlines()
if "--lowest" in sys.argv:  # an extra's floor replaces the core's
    lines = list({line.partition(">=")[0]: line.replace(">=", "==") for line in lines}.values())
print(*lines, sep="\n")
