"""A config as dotted keys, the way `--set` names them."""

import json

from muster.core.config.code import Json


def dotted(section: Json, at: str = "") -> dict[str, str]:
    """Each value as the text of its JSON."""
    found: dict[str, str] = {}
    for key, value in section.items():
        if isinstance(value, dict) and value:
            found |= dotted(value, f"{at}{key}.")
        else:
            found[f"{at}{key}"] = json.dumps(value, ensure_ascii=False)
    return found
