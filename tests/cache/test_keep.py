import numpy as np
import pytest

import edgeattn
from filling import contents, feed, filled, manager, tokens

pytestmark = pytest.mark.native


def test_int8_tokens_that_stay_in_their_page_keep_their_bytes():
    cache = filled(manager(), tokens(67))
    keys, values = cache.read(0)
    cache.keep([(0, 59), (60, 3), (64, 2)])
    kept = [*range(59), 60, 61, 62, 64, 65]
    np.testing.assert_array_equal(cache.read(0)[0][:62], keys[kept[:62]])
    np.testing.assert_allclose(cache.read(0)[0], keys[kept], atol=0.02)
    np.testing.assert_array_equal(cache.read(0)[1], values[kept])


@pytest.mark.parametrize("windows", [None, [None, 30]])
def test_kept_keys_are_turned_to_their_new_positions(windows):
    owner, rows = manager(kv="float32", rope=100.0, windows=windows, chunk=16), tokens(200)
    cache, direct = filled(owner, rows), filled(owner, np.concatenate([rows[:4], rows[101:]]))
    cache.keep([(0, 4), (101, 99)])
    np.testing.assert_allclose(feed(owner, cache, tokens(3, 1)), feed(owner, direct, tokens(3, 1)), atol=1e-5)


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ([(0, 5), (4, 2)], r"\(4, 2\).*at 5.*overlap"),
        ([(6, 2), (0, 2)], "in order"),
        ([(195, 6)], "ends at 201.*200 tokens"),
        ([(-1, 2)], "start is -1"),
        ((0, 5), r"a list of \(start, length\)"),
        ([(0, 4), (190, 10)], "cannot keep token 0.*window of 30"),
    ],
)
def test_bad_ranges_lose_nothing(ranges, message):
    cache = filled(manager(windows=[None, 30]), tokens(200))
    before = contents(cache)
    with pytest.raises(edgeattn.Error, match=message):
        cache.keep(ranges)
    np.testing.assert_array_equal(contents(cache), before)
