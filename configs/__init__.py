"""Bundled experiments: one short file each. `muster run NAME` finds them by file name."""
