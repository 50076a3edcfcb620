"""`cartpole_ppo` on simulators that dial in, such as `clients/cartpole.js`."""

import numpy as np
from gymnasium import spaces

from muster.entry import derive

env = dict(manager="external", observation_space=spaces.Box(-np.inf, np.inf, (4,)), action_space=spaces.Discrete(2))

config = derive("cartpole_ppo", {"env": env, "name": "cartpole_external", "system": {}})
