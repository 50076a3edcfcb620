"""Policies written as a user would write one."""

import dataclasses
from pathlib import Path

import torch
from torch import nn

from muster.policy import ActMode, Decision, LearnMode, Pacing, Policy, PolicySettings, Shared
from muster.policy.algorithms import ppo


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("value", torch.zeros((), dtype=torch.int64))


class VersionSettings(PolicySettings):
    max_lag: int = 1


class ActVersion(ActMode):
    def act(self, inputs, command):
        return Decision(self.state["version"].value.expand(len(inputs.memory)))


class CountVersions(LearnMode):
    def learn(self, batch, command):
        recorded = torch.from_numpy(batch.fragment.version.repeat(batch.fragment.length))
        version = self.state["version"].value
        metrics = {"mismatches": (recorded != batch.action).sum(), "worst_lag": (version - batch.action).max()}
        version += 1
        return metrics


VERSION = Policy(
    settings=VersionSettings,
    state=lambda settings, spaces: {"version": Shared(Tally())},
    pacing=lambda settings: Pacing(steps=16, max_lag=settings.max_lag),
    learn=CountVersions,
    collect=ActVersion,
    eval=ActVersion,
)
"""Its action is its version."""


class ReportingSettings(ppo.Settings):
    report_dir: str


def report(mode, name):
    """Appends this process's value statistics, with the network's fingerprint to tell the version by."""
    normalizer, fingerprint = mode.state["value_normalizer"], next(mode.state["network"].parameters()).sum().item()
    with Path(mode.settings.report_dir, name).open("a") as file:
        print(fingerprint, normalizer.count.item(), normalizer.mean.item(), normalizer.variance.item(), file=file)


class ReportingCollect(ppo.Collect):
    def act(self, inputs, command):
        report(self, "collect")
        return super().act(inputs, command)


class ReportingEval(ppo.Eval):
    def act(self, inputs, command):
        report(self, "eval")
        return super().act(inputs, command)


class ReportingLearn(ppo.Learn):
    def learn(self, batch, command):
        metrics = super().learn(batch, command)
        report(self, "learn")
        return metrics


REPORTING = dataclasses.replace(
    ppo.PPO, settings=ReportingSettings, collect=ReportingCollect, eval=ReportingEval, learn=ReportingLearn
)
