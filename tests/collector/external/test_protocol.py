"""The parser of simulators' requests."""

import base64
import json

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from werkzeug.exceptions import BadRequest

from muster.collector.external.protocol import Message, Reader, containers_needed
from muster.core.config.settings import EnvSettings
from muster.core.data.spaces import Spaces

SPACE = spaces.Dict(
    eye=spaces.Box(0, 255, (2, 2), np.uint8), body=spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(3)])
)
SPACES = Spaces.of(SPACE, spaces.Discrete(2), dict(action_mask=None))
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=6,
)
PLACES = [(), ("simulator",), ("request",), ("envs",), ("envs", 0)]
PLACES += [("envs", 0, name) for name in ("observation", "reward", "terminated", "info", "done")]
PLACES += [
    ("envs", 0, "observation", *route)
    for route in (["eye"], ["eye", 0], ["body"], ["body", 0], ["body", 0, 1], ["body", 1])
]
PLACES += [("envs", 0, "info", name) for name in ("action_mask", "fuel")]


def body(place=None, value=None):
    observation = dict(eye=[[1, 2], [3, 4]], body=[[0.5, -0.5], 2])
    entry = dict(
        observation=observation, reward=1, terminated=False, truncated=True, info=dict(action_mask=[0, 1], fuel=3)
    )
    holder = whole = {"": dict(simulator="a", request=1, envs=[entry])}
    if place is not None:
        for key in ("", *place)[:-1]:
            holder = holder[key]
        holder[("", *place)[-1]] = value
    return json.dumps(whole[""]).encode()


def read(data):
    message = Message.read(data)
    return Reader(SPACES, EnvSettings(info_keys=["fuel"])).read(message.envs, ["action"] * len(message.envs)).steps


@settings(max_examples=200)
@given(st.sampled_from(PLACES), JSON)
def test_any_value_in_any_place_is_refused_or_gives_sound_arrays(place, value):
    try:
        steps = read(body(place, value))
    except BadRequest as error:
        assert 0 < len(error.description) < 600
        return
    for name, space in SPACES.stored.items() if steps else ():
        part = steps.observation[name]
        assert (part.shape, part.dtype) == ((1, *space.shape), space.dtype) and np.isfinite(part).all()
    assert not steps or (np.isfinite(steps.reward).all() and 0 <= steps.observation["body.1"][0] <= 2)


@given(st.binary(min_size=4, max_size=4))
def test_an_image_is_the_same_as_bytes_and_as_lists(data):
    as_text = read(body(("envs", 0, "observation", "eye"), base64.b64encode(data).decode()))
    as_lists = read(body(("envs", 0, "observation", "eye"), [list(data[:2]), list(data[2:])]))
    assert as_text.observation["eye"].tobytes() == as_lists.observation["eye"].tobytes() == data


@pytest.mark.parametrize(
    ("place", "value", "words"),
    [
        (("observation", "body", 0), [1, 2, 3], r"envs.0: 'body.0' has shape \(3,\)"),
        (("observation", "body", 0, 1), float("nan"), "envs.0: its 'body.0' is NaN"),
        (("observation", "eye"), "AAAA", "an image has 3 bytes"),
        (("reward",), None, "reward is missing"),
        (("reward",), "1", "envs.0.reward: Input should be a valid number"),
        (("done",), True, "envs.0.done: there is no such field"),
        (("info", "fuel"), "low", "not a number"),
    ],
)
def test_a_refusal_names_its_cause(place, value, words):
    with pytest.raises(BadRequest, match=words):
        read(body(("envs", 0, *place), value))
    with pytest.raises(BadRequest, match="Invalid JSON"):
        read(b"[" * 100_000)


@pytest.mark.parametrize(
    ("place", "value"), [(("envs",), [[]] * 999), (("envs", 0), {str(key): 1 for key in range(999)})]
)
def test_a_wide_malformed_body_gives_one_error(place, value):
    with pytest.raises(BadRequest) as caught:
        read(body(place, value))
    assert len(caught.value.description.split("; ")) == 1


def test_a_body_may_have_only_about_as_many_lists_as_its_observations_need():
    tall = Spaces.of(spaces.Box(0, 1, (2**16, 1, 1)), spaces.Discrete(2), {})
    data = json.dumps(dict(simulator="a", request=1, envs=[dict(observation=[[[0]]] * 2**16)] * 2)).encode()
    assert len(Message.read(data, containers_needed(tall, envs=2)).envs) == 2
    with pytest.raises(BadRequest, match="lists and objects"):
        Message.read(data, containers_needed(SPACES, envs=2))
