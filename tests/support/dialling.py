"""An env for a simulator that has only Python 3.7, and the old Gym API. `python dialling.py URL` serves four."""

import random
import sys


class Guess:
    """It pays for repeating the bit that it shows, for five steps."""

    def seed(self, seed):
        self.random = random.Random(seed)

    def reset(self):
        self.steps, self.bit = 0, self.random.randrange(2)
        return [self.bit, 0, 0, 0]

    def step(self, action):
        reward, self.steps, self.bit = action == self.bit, self.steps + 1, self.random.randrange(2)
        return [self.bit, 0, 0, 0], reward, self.steps == 5, {"TimeLimit.truncated": True, "note": object()}


if __name__ == "__main__":
    from muster_client import serve

    serve([Guess() for _ in range(4)], sys.argv[1])
