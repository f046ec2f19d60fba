"""The rows of Parquet and Arrow files."""

from collections.abc import Iterator
from typing import IO, Any

from treadle.data.rows import MAX_ROW, BadRow, Row, checked

COLUMNAR_MAGIC = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")  # Parquet, and Arrow's file and stream layouts
BATCH_ROWS = 32  # few, since a value that Parquet stores once may be large and in every row
BATCH_BYTES = 8 << 20


class RowTooLarge(Exception):
    """A row is over the limit. With `rows` above 1 it is one of so many, which have not been unpacked."""

    def __init__(self, rows: int = 1) -> None:
        self.rows = rows


def columnar_rows(file: IO[bytes], magic: bytes, skip: int) -> Iterator[Row]:
    """Yield the rows after the first `skip`. Raises BadRow if the file is damaged."""
    import pyarrow as pa

    try:
        if magic.startswith(b"PAR1"):
            batches, skip = _parquet_batches(file, skip)
        elif magic.startswith(b"ARROW1"):
            arrow_file = pa.ipc.open_file(file)
            batches = map(arrow_file.get_batch, range(arrow_file.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        for batch in batches:
            batch.validate(full=True)
            for start in range(skip, len(batch), BATCH_ROWS):
                yield from _rows_of(batch.slice(start, BATCH_ROWS))
            skip = max(0, skip - len(batch))
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise BadRow(str(error)) from None


def _parquet_batches(file: IO[bytes], skip: int) -> tuple[Iterator[Any], int]:
    """Return the batches from the row group that holds row `skip` on, and the rows still to skip in them."""
    import pyarrow.parquet as pq

    table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)  # or whole columns would be read at once
    first = 0
    while first < table.num_row_groups and skip >= table.metadata.row_group(first).num_rows:
        skip -= table.metadata.row_group(first).num_rows
        first += 1

    def batches() -> Iterator[Any]:
        for number in range(first, table.num_row_groups):
            group = table.metadata.row_group(number)
            mean_bytes = max(1, group.total_byte_size // max(1, group.num_rows))
            if mean_bytes > 4 * MAX_ROW:  # a character takes at most four bytes
                raise RowTooLarge(group.num_rows)
            size = max(1, min(BATCH_ROWS, BATCH_BYTES // mean_bytes))
            yield from table.iter_batches(size, [number], use_threads=False)

    return batches(), skip


def _rows_of(batch: Any) -> Iterator[Row]:
    if batch.nbytes <= min(BATCH_BYTES, MAX_ROW):
        yield from (_without_nulls(checked(row)) for row in batch.to_pylist())
        return
    for index in range(len(batch)):
        row = batch.slice(index, 1)
        if sum(map(_size, row.columns)) > MAX_ROW:
            raise RowTooLarge
        yield _without_nulls(checked(row.to_pylist()[0]))


def _size(array: Any) -> int:
    """Count the characters, bytes and numbers in an array, without making Python objects of them."""
    import pyarrow as pa
    import pyarrow.compute as pc

    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _size(array.storage)
    if pa.types.is_dictionary(kind):
        return _size(array.dictionary_decode())
    if pa.types.is_struct(kind):
        return sum(map(_size, array.flatten()))
    if pa.types.is_map(kind):
        return _size(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if hasattr(kind, "value_field"):  # any kind of list
        return _size(array.flatten())
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return int(pc.sum(pc.utf8_length(array.cast(pa.large_string())), min_count=0).as_py())
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind):
        return int(pc.sum(pc.binary_length(array.cast(pa.large_binary())), min_count=0).as_py())
    return len(array)


def _without_nulls(value: Any) -> Any:
    """Remove null members, since Arrow gives each object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
