"""Packs the Muster that is running into a wheel, so that an image can install it without a checkout or an index."""

import base64
import hashlib
from importlib import metadata
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from muster.core.config.imports import walk
from muster.core.system.versions import DISTRIBUTION, PACKAGES, ROOT

_WHEEL = "Wheel-Version: 1.0\nGenerator: muster\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def write_wheel(folder: Path) -> Path:
    """Write the wheel into a folder, and return its path."""
    installed = metadata.distribution(DISTRIBUTION)
    stem = f"{DISTRIBUTION.replace('-', '_')}-{installed.version}"
    paths = [path for package in (*PACKAGES, "docker") for path in walk(ROOT / package)]
    paths += [ROOT / "compose.yaml", ROOT / "configs" / "py.typed", *sorted(ROOT.glob("configs/*.py"))]
    files = {f"muster/{path.relative_to(ROOT).as_posix()}": path.read_bytes() for path in paths}
    files[f"{stem}.dist-info/WHEEL"] = _WHEEL.encode()
    about = installed.read_text("METADATA") or installed.read_text("PKG-INFO")  # pip leaves the latter in a checkout
    files[f"{stem}.dist-info/METADATA"] = str(about).encode()
    files[f"{stem}.dist-info/entry_points.txt"] = str(installed.read_text("entry_points.txt")).encode()
    record = f"{stem}.dist-info/RECORD"
    lines = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[record] = "".join([*lines, f"{record},,\n"]).encode()

    wheel = folder / f"{stem}-py3-none-any.whl"
    with ZipFile(wheel, "w") as archive:
        for name, data in files.items():
            archive.writestr(ZipInfo(name), data, ZIP_DEFLATED)  # with no date, so the same Muster gives the same file
    return wheel


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
