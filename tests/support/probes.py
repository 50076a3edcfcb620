"""Policies that show what their modes were given."""

import dataclasses

import torch

from muster.policy import ActMode, Decision, LearnMode, Pacing, Policy, PolicySettings, Shared
from muster.policy.algorithms import ppo


class Recompute(ppo.Learn):
    def learn(self, batch, command):
        """Reports how far the log-probabilities are from the collector's, by both ways of laying a batch out."""
        collected = batch.record["log_prob"]
        errors = [self.assess(batch)[0] - collected]
        with torch.no_grad():
            for inputs, columns in batch.minibatches(32, action=batch.action, collected=collected):
                errors.append(self.network(inputs)[0].log_prob(columns["action"]) - columns["collected"])
        return super().learn(batch, command) | {"log_prob_error": torch.cat(errors).abs().max()}


RECOMPUTING_PPO = dataclasses.replace(ppo.PPO, learn=Recompute)


class Echo(ActMode):
    def act(self, inputs, command):
        return Decision(inputs.observation["observation"])


class CompareEcho(LearnMode):
    def learn(self, batch, command):
        error = batch.stored["observation"][batch.rows] - batch.action
        return {"stored_error": error.abs().max(), "learned_reward": batch.reward.mean()}


ECHO = Policy(
    settings=PolicySettings,
    state=lambda settings, spaces: {"unused": Shared(torch.nn.Linear(1, 1))},
    pacing=lambda settings: Pacing(steps=50, max_lag=1),
    learn=CompareEcho,
    collect=Echo,
    eval=Echo,
)
"""Its action is its preprocessed observation."""
