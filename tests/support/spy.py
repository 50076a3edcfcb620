"""PPO that also writes down every batch that its learner sees."""

import dataclasses
from pathlib import Path

from muster.core.data.fragment import Fragment
from muster.core.system.files import write_whole
from muster.policy.algorithms import ppo


class Settings(ppo.Settings):
    spy_dir: str


class Learn(ppo.Learn):
    batches = 0

    def learn(self, batch, command):
        self.batches += 1
        write_whole(Path(self.settings.spy_dir, f"{self.batches:06}.batch"), batch.fragment.to_bytes())
        return super().learn(batch, command)


SPY = dataclasses.replace(ppo.PPO, settings=Settings, learn=Learn)


def spy_policy(folder, **settings):
    """A config's `policy`. A batch that is redone after a crash overwrites its first copy."""
    folder.mkdir(exist_ok=True)
    quick = dict(collect=dict(steps=64), learn=dict(epochs=1), eval=dict(every_steps=None))
    return dict(type="tests.support.spy:SPY", spy_dir=str(folder)) | quick | settings


def seen_batches(folder):
    return [Fragment.from_bytes(path.read_bytes()) for path in sorted(folder.glob("*.batch"))]
