import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from muster.collector.recorder import Recorder
from muster.core.data.fragment import Fragment

# A step is its stream, how it ends, and the fragment that carries it. Fragment 3 never arrives.
steps = st.lists(st.tuples(st.integers(0, 2), st.sampled_from("...TL"), st.integers(0, 3)), max_size=40)


@given(steps, st.none() | st.integers(1, 4), st.randoms(use_true_random=False))
def test_steps_scattered_over_fragments_join_into_their_streams(steps, max_length, random):
    recorders, counts, arrived = [Recorder(0, max_length) for _ in range(4)], [0, 0, 0], {}
    fragments = []
    for ticket, (stream, end, carrier) in enumerate([(0, ".", 0), *steps]):
        code, recorder = np.array([1000.0 * stream + counts[stream]]), recorders[carrier]
        recorder.add_actions({"x": code}, {"note": -code}, ticket=np.array([ticket]), action=code, memory=code[None])
        if carrier != 3 and random.random() < 0.2:  # a report, while this step is still under way
            fragments.append(recorder.pack())
        recorder.add_results(
            {"x": code + (1 if end == "." else 0.5)},
            ticket=np.array([ticket]),
            stream=np.array([stream]),
            step=np.array([counts[stream]]),
            reward=code,
            terminated=np.array([end == "T"]),
            truncated=np.array([end == "L"]),
        )
        if carrier != 3:
            arrived[code.item()] = end
        counts[stream] += 1
    fragments += [recorder.pack() for recorder in recorders[:3]]
    fragments = [Fragment.from_bytes(packed.to_bytes()) for packed in fragments if packed]
    random.shuffle(fragments)

    whole, codes = Fragment.join(fragments), sorted(arrived)

    assert whole.action.tolist() == whole.reward.tolist() == (-whole.record["note"]).tolist() == codes
    assert whole.observation["x"][whole.rows].tolist() == codes
    assert whole.observation["x"][whole.rows + 1].tolist() == [c + (1 if arrived[c] == "." else 0.5) for c in codes]
    assert whole.terminated.tolist() == [arrived[code] == "T" for code in codes]
    assert whole.continues.tolist() == [arrived[code] == "." and code + 1 in arrived for code in codes]
    assert whole.memory[:, 0].tolist() == whole.action[whole.starts].tolist()
    assert whole.length.max() <= (max_length or len(codes))
