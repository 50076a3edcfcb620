"""Names the settings that would make a policy's updates faster."""

from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.settings import FeedForward, TapedSettings
from muster.policy.tape.declaration import is_tapeable
from muster.policy.tape.precision import WIDE


def advice_on_updates(policy: ConfiguredPolicy) -> str:
    """Return a sentence for each of `policy.precision` and `policy.compile` that is off, if the network is wide."""
    settings, model = policy.settings, getattr(policy.settings, "model", None)
    if not (isinstance(settings, TapedSettings) and isinstance(model, FeedForward)):
        return ""
    widest = max([*model.hidden, *(getattr(model, "critic_hidden", None) or ())], default=0)
    if widest < WIDE or not is_tapeable(policy.declaration.learn):
        return ""
    advice = []
    if settings.precision == "float32":
        advice.append("Layers this wide learn faster with policy.precision='bfloat16', where the CPU or GPU has it.")
    if not settings.compile and settings.tape and settings.sequence_length is None:
        advice.append("In a long run on a CPU, try policy.compile=True.")
    return " ".join(advice)
