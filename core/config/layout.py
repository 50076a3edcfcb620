"""The processes that a run consists of."""

from pydantic import BaseModel

from muster.core.config.settings import StopSettings, SystemSettings


class Layout(BaseModel):
    """What a launcher needs to know of a resolved config. It has no code, and needs no torch."""

    name: str
    stop: StopSettings
    system: SystemSettings
    collectors: int
    """Training collectors to start: `system.collectors`, or none for a policy that collects nothing."""
    has_evaluator: bool
    """Whether to start an evaluation-only collector. External simulators evaluate where they train."""
    needs_envs: bool = True
    """False for a run that learns from stored steps and has no evaluations."""
    external_address: tuple[str, int] | None = None
