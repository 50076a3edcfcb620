"""Names the settings that would make a policy's updates faster."""

from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.settings import FeedForward, TapedSettings
from muster.policy.tape.declaration import is_tapeable
from muster.policy.tape.precision import WIDE


def advice_on_updates(policy: ConfiguredPolicy) -> str:
    """Return a sentence for a variant that lacks its declaration, or for each setting that a wide network lacks."""
    settings, learn, model = policy.settings, policy.declaration.learn, getattr(policy.settings, "model", None)
    if not (isinstance(settings, TapedSettings) and isinstance(model, FeedForward)):
        return ""
    could_tape = settings.tape and settings.sequence_length is None
    if not is_tapeable(learn):
        is_variant = could_tape and isinstance(learn, type) and any(map(is_tapeable, learn.__mro__))
        return f"If {learn.__qualname__} keeps the rule of a tape, @tapeable makes it faster." if is_variant else ""
    if max([*model.hidden, *(getattr(model, "critic_hidden", None) or ())], default=0) < WIDE:
        return ""
    advice = []
    if settings.precision == "float32":
        advice.append("Layers this wide learn faster with policy.precision='bfloat16', where the CPU or GPU has it.")
    if not settings.compile and could_tape:
        advice.append("In a long run on a CPU, try policy.compile=True.")
    return " ".join(advice)
