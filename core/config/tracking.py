"""The settings that send a run to Weights & Biases or MLflow."""

import difflib
import os
from typing import Any

from pydantic import JsonValue, ValidationInfo, field_validator, model_validator

from muster.core.config.section import Section
from muster.core.system.extras import require_extra

KEYWORDS = {
    "wandb": (
        *("entity", "project", "name", "group", "job_type", "tags", "notes", "id", "dir", "mode", "settings", "config"),
        *("config_exclude_keys", "config_include_keys", "allow_val_change", "force", "reinit", "resume", "save_code"),
        *("sync_tensorboard", "monitor_gym"),
    ),
    "mlflow": (
        *("experiment_id", "run_name", "tags", "description", "run_id", "parent_run_id", "nested"),
        "log_system_metrics",
    ),
}
"""Those of `wandb.init` and `mlflow.start_run`, but for the ones that fork or rewind a run."""
VARIABLES = {
    "wandb": "WANDB_API_KEY and WANDB_BASE_URL",
    "mlflow": "MLFLOW_TRACKING_URI, MLFLOW_TRACKING_TOKEN and MLFLOW_EXPERIMENT_NAME",
}


class TrackingSettings(Section):
    wandb: dict[str, JsonValue] | None = None
    """Keywords of `wandb.init`, such as `project`. The key comes from `WANDB_API_KEY` or `wandb login`."""
    mlflow: dict[str, JsonValue] | None = None
    """Keywords of `mlflow.start_run`, such as `tags`. The server comes from `MLFLOW_TRACKING_URI`."""

    @property
    def chosen(self) -> dict[str, dict[str, JsonValue]]:
        """The keywords of each tracker that is turned on, by its name."""
        return {name: keywords for name, keywords in self if keywords is not None}

    def require_extras(self) -> None:
        for name in self.chosen:
            require_extra(name, name)

    @model_validator(mode="before")
    @classmethod
    def _refuse_a_bare_name(cls, given: Any) -> Any:
        if isinstance(given, str) and given in KEYWORDS:
            raise ValueError(f"should be a dict, not {given!r}. Write tracking=dict({given}=dict()).")
        return given

    @field_validator("wandb", "mlflow", mode="before")
    @classmethod
    def _check_keywords(cls, given: Any, info: ValidationInfo) -> Any:
        name = str(info.field_name)
        if given is True:
            raise ValueError(f"should be a dict, not True. Write tracking=dict({name}=dict()).")
        if not isinstance(given, dict):
            return given
        for key in given:
            if key not in KEYWORDS[name]:
                guess = "".join(
                    f" Did you mean {each!r}?" for each in difflib.get_close_matches(key, KEYWORDS[name], 1)
                )
                raise ValueError(
                    f"unknown key {key!r}.{guess} The keys here are: {', '.join(KEYWORDS[name])}. "
                    f"{VARIABLES[name]} go in the environment."
                )
        return {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in given.items()}
