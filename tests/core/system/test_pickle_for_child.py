import pickle
import traceback

import pytest

from muster.core.system.pickle_for_child import pickle_for_child


def test_a_traceback_from_pickled_code_names_its_file():
    class Local:
        def step(self):
            return [1 / number for number in (1, 0)]

    with pytest.raises(ZeroDivisionError) as caught:
        pickle.loads(pickle_for_child(Local))().step()

    frame = traceback.extract_tb(caught.tb)[-1]
    assert frame.filename == __file__ and "1 / number" in frame.line
