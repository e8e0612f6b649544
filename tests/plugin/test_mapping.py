import numpy as np

from edgeattn.plugin.mapping import Mapper


def test_a_view_outlives_its_block_and_its_neighbours():
    mapper = Mapper()
    blocks = [mapper.map(700_001) for _ in range(120)]
    for number, block in enumerate(blocks):
        block[:] = number
    views = [block[1:].view(np.uint16).reshape(-1, 10) for block in blocks[::7]]
    del mapper, blocks, block
    assert [set(np.unique(view)) for view in views] == [{number * 257} for number in range(0, 120, 7)]
