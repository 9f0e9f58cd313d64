"""What a block remembers when one of its columns changes."""

import numpy as np

from causalgraph.data.block import Block


def total_of_x(block):
    rest = block.apart_from("t")
    return rest.remembered("total", lambda: [rest.columns["x"].sum()])


def test_work_apart_from_a_column_is_done_once_for_all_its_values():
    block = Block.of({"x": np.arange(4.0), "t": np.zeros(4)}, 4)
    treated = block.with_column("t", np.ones(4))
    assert total_of_x(treated) is total_of_x(block)
    assert total_of_x(treated.with_column("t", np.zeros(4))) is total_of_x(block)


def test_it_is_done_again_when_another_column_or_the_rows_change():
    block = Block.of({"x": np.arange(4.0), "t": np.zeros(4)}, 4)
    assert total_of_x(block) == [6]
    assert total_of_x(block.with_column("x", np.ones(4))) == [4]
    assert total_of_x(block.take(slice(3))) == [3]
