"""A config as dotted keys, the way `--set` names them."""

import json

from muster.core.config.code import PATHS_AS_GIVEN, Json


def dotted(section: Json, at: str = "") -> dict[str, str]:
    """Flatten a config into dotted keys, each with its value as JSON text."""
    found: dict[str, str] = {}
    for key, value in section.items():
        if isinstance(value, dict) and value:
            found |= dotted(value, f"{at}{key}.")
        elif key != PATHS_AS_GIVEN:  # which differs between two copies of one project
            found[f"{at}{key}"] = json.dumps(value, ensure_ascii=False)
    return found
