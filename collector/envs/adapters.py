"""Builds an env, and puts it behind the adapter for its API."""

from muster.collector.envs.generators import seed_generators
from muster.collector.envs.gym_adapter import GymAdapter
from muster.collector.envs.pettingzoo_adapter import PettingZooAdapter
from muster.worker.env_factory import EnvFactory, has_several_agents
from muster.worker.slot import Slot

Adapter = GymAdapter | PettingZooAdapter


def build_adapter(factory: EnvFactory, slot: Slot, build_seed: int) -> Adapter:
    """Build an env, seeding the global generators after its import and its constructor, which may both reseed them."""
    factory.import_code()
    seed_generators(build_seed)
    env = factory.build(slot)
    seed_generators(slot.seed)
    return PettingZooAdapter(env, factory, slot) if has_several_agents(env) else GymAdapter(env, factory, slot)
