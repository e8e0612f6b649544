"""Tables that stay on disk: the same rows as in memory, no memory for the rest, and files that change."""

import os
import tracemalloc
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from edgeattn.errors import BadInput
from edgeattn.program.interpreter import interpret
from edgeattn.program.ops import Gather, Input, MatMul
from edgeattn.program.tables import ON_DISK_FROM, DiskTables
from edgeattn.program.weights import Files, Matrix, TensorRef
from edgeattn.testing.samples import Sample
from sample_program import compiled


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr("edgeattn.program.tables.ON_DISK_FROM", 1)


def in_file(matrix):
    """Its scales stay among the constants."""
    return replace(matrix, values=replace(matrix.values, file="weights"))


def written(sample, folder):
    (folder / "weights").write_bytes(sample.constants.data)
    return Files(folder, bytes(sample.constants.data), ["weights"])


def rows_of(tables, indices):
    return tables.with_rows(0, {"ids": np.array(indices)})[tables.program.routines[0].ops["rows"].name]


@pytest.mark.native
@pytest.mark.parametrize(("bits", "signed"), [(4, False), (4, True), (8, True), (16, False), (32, False)])
def test_rows_from_disk_are_those_of_the_table(any_size, tmp_path, bits, signed):
    sample = Sample(bits)
    first = sample.matrix(40, 2100, scales="float16").part(3, 33)
    second = sample.matrix(9, 2100, 4096, zeros=False)
    first = replace(first, blocks=first.blocks and replace(first.blocks, signed=signed))
    sample.ops = {"rows": Gather((in_file(first), in_file(second)), "ids")}
    files = written(sample, tmp_path)
    with (
        closing(DiskTables(sample.program(["rows"]), files)) as tables,
        compiled(tables.program, files) as executable,
    ):
        assert isinstance(tables.program.routines[0].ops["rows"], Input)
        for shape in ((2, 50), (1,), (0,)):
            host = {"ids": sample.random.integers(-39, 39, shape)}
            result = executable.run(0, tables.with_rows(0, host), [])["rows"]
            np.testing.assert_array_equal(result, interpret(sample.ops, files, host)["rows"].astype("f4"))
        with pytest.raises(BadInput, match="index 39 is outside"):
            rows_of(tables, [39])


def test_a_table_that_is_small_tied_or_transposed_is_left_to_the_backend(tmp_path):
    (tmp_path / "weights").touch()
    os.truncate(tmp_path / "weights", ON_DISK_FROM)
    large = Matrix(TensorRef("weights", 0, "float32", (2048, 2048)), 2048, 0, 2048)
    for table, head, on_disk in [
        (large, {}, True),
        (large.part(0, 2047), {}, False),
        (large, {"head": MatMul("rows", (large,))}, False),
        (replace(large, transposed=True), {}, False),
    ]:
        sample = Sample(32)
        sample.ops = {"rows": Gather((table,), "ids"), **head}
        with closing(DiskTables(sample.program(["rows"]), Files(tmp_path, b"", ["weights"]))) as tables:
            assert (tables.program != sample.program(["rows"])) == on_disk


def test_reading_all_over_a_table_of_gigabytes_keeps_nothing(tmp_path):
    sample, stored = Sample(16), TensorRef("weights", 0, "float16", (262144, 8960))
    sample.ops = {"rows": Gather((Matrix(stored, 8960, 0, 262144),), "ids")}
    with (tmp_path / "weights").open("wb") as file:
        file.seek(stored.nbytes - 2)
        file.write(np.float16(7).tobytes())
    tracemalloc.start()
    with closing(DiskTables(sample.program(["rows"]), Files(tmp_path, b"", ["weights"]))) as tables:
        sums = [rows_of(tables, range(first, 262144, 8192)).sum() for first in range(8172, 8192)]
        held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sums == [0] * 19 + [7]
    assert held < 2**17 and peak < 2 * 32 * 8960 * 4


@pytest.mark.parametrize("change", ["shrinks", "is overwritten", "is deleted", "is replaced"])
def test_a_file_that_changes_gives_the_same_rows_or_an_error(any_size, tmp_path, change):
    sample, path = Sample(4), tmp_path / "weights"
    sample.ops = {"rows": Gather((in_file(sample.matrix(40, 64)),), "ids")}
    files = written(sample, tmp_path)
    os.utime(path, (1, 1))
    with closing(DiskTables(sample.program(["rows"]), files)) as tables:
        right = rows_of(tables, [39])
        if change in ("is deleted", "is replaced"):
            path.unlink()
        if change != "is deleted":
            path.write_bytes(bytes(100 if change == "shrinks" else len(files.constants)))
        if change in ("is deleted", "is replaced"):
            np.testing.assert_array_equal(rows_of(tables, [39]), right)
        else:
            with pytest.raises(BadInput, match=r"weights.* the model again"):
                rows_of(tables, [39])
    with pytest.raises(BadInput, match="closed"):
        rows_of(tables, [39])


def test_a_table_outside_its_file_is_refused_at_loading(any_size, tmp_path):
    sample = Sample(4)
    sample.ops = {"rows": Gather((in_file(sample.matrix(40, 64)),), "ids")}
    files = written(sample, tmp_path)
    os.truncate(tmp_path / "weights", 100)
    with pytest.raises(BadInput, match="outside"):
        DiskTables(sample.program(["rows"]), files)
