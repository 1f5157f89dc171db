"""Tables in memory or in Arrow's formats: pandas, Polars, Hugging Face `datasets` and Parquet."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from cambium.data.archives import Spool, require_modest_expansion
from cambium.data.listing import Document
from cambium.data.sources import Source, column_values, is_image_object, source_of
from cambium.data.tables.table import DataTable, as_cell
from cambium.errors import CambiumError, needs_extra

SHARD_SUFFIXES = (".parquet", ".arrow")
MOST_SHARD_ROWS = 20_000_000
BATCH_ROWS = 64  # so that few images are in memory at once


def library_of(data: Any) -> set[str]:
    """Return the packages that define an object's class and its bases, without importing any."""
    return {cls.__module__.partition(".")[0] for cls in type(data).__mro__}


def as_table(data: Any, name: str | None = None) -> DataTable | None:
    """Return the table that a data frame or a Hugging Face dataset holds, and None for others."""
    libraries = library_of(data)
    if "datasets" in libraries and hasattr(data, "features") and hasattr(data, "with_format"):
        return _from_dataset(data, name or "the dataset")
    name = name or "the data frame"
    if "polars" in libraries and hasattr(data, "collect"):
        data = data.collect()
    if "pandas" in libraries and hasattr(data, "columns"):
        if not data.columns.is_unique:
            raise CambiumError(f"{name.capitalize()} has two columns with the same name.")
        columns = {str(heading): column_values(data[heading]) for heading in data.columns}
        if data.index.name is not None or data.index.inferred_type == "string":  # set_index("file")
            columns.setdefault(str(data.index.name or "index"), data.index.tolist())
    elif "polars" in libraries and hasattr(data, "columns"):
        columns = data.to_dict(as_series=False)
    elif "pyarrow" in libraries and hasattr(data, "column_names"):
        return _from_batches(name, data.schema, data.to_batches(BATCH_ROWS), Spool())
    else:
        return None
    cells = {
        heading: [_cell(f"{name}, row {row}", value) for row, value in enumerate(values, 1)]
        for heading, values in columns.items()
    }
    return DataTable(name, cells)


def _cell(name: str, value: Any) -> Any:
    if isinstance(value, dict) and "bytes" in value and value["bytes"] is None:
        return as_cell(value.get("path"))
    return source_of(value, name) if is_image_object(value) else as_cell(value)


def _from_dataset(dataset: Any, name: str) -> DataTable:
    """Read a Hugging Face dataset. Its images are fetched later, as the bytes of their files."""
    if not hasattr(dataset, "__len__"):
        raise CambiumError("A streamed dataset has no length. Load it without streaming=True.")
    arrow = dataset.with_format("arrow", columns=dataset.column_names)

    def fetch(column: str, row: int) -> bytes:
        value = arrow[row].column(column)[0].as_py()
        if value is None:
            raise CambiumError("there is no image")
        return source_of(value, name).read()

    columns: dict[str, list[Any]] = {}
    for heading, feature in dataset.features.items():
        if type(feature).__name__ == "Image" or "binary" in str(getattr(feature, "dtype", "")):
            columns[heading] = [
                Source(f"{name}, row {row + 1}", partial(fetch, heading, row))
                for row in range(len(dataset))
            ]
        else:
            values = dataset.with_format("arrow", columns=[heading])[:].column(heading).to_pylist()
            columns[heading] = list(map(as_cell, values))
    return DataTable(name, columns, class_names=_class_names(dataset.features.to_dict()))


def read_shard(document: Document, spool: Spool) -> DataTable:
    """Read a Parquet or Arrow file. Its images are compressed in groups, so they go to `spool`."""
    with needs_extra("Reading Parquet and Arrow files", "parquet"):
        import pyarrow
        import pyarrow.parquet

    try:
        with document.open() as file:
            if document.suffix == ".parquet":
                parquet = pyarrow.parquet.ParquetFile(file)
                _require_within_limits(document, parquet.metadata)
                schema, batches = parquet.schema_arrow, parquet.iter_batches(BATCH_ROWS)
            else:
                batches = pyarrow.ipc.open_stream(file)
                schema = batches.schema
            return _from_batches(document.path, schema, batches, spool)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise CambiumError(
            f"{document} is damaged or incomplete ({error}). In a Git clone, run: git lfs pull"
        ) from error


def _require_within_limits(document: Document, metadata: Any) -> None:
    if metadata.num_rows > MOST_SHARD_ROWS:
        raise CambiumError(f"{document} has more than the limit of {MOST_SHARD_ROWS:,} rows.")
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    unpacked = sum(group.total_byte_size for group in groups)
    require_modest_expansion(document.path, document.folder.storage.size(document.path), unpacked)


def _from_batches(name: str, schema: Any, batches: Iterator[Any], spool: Spool) -> DataTable:
    """Read Arrow's record batches, and put their images into `spool`."""
    columns: dict[str, list[Any]] = {heading: [] for heading in schema.names}
    for batch in batches:
        for heading, values in batch.to_pydict().items():
            cells = columns[heading]
            for value in values:
                place = f"{name}, row {len(cells) + 1}"
                content = value.get("bytes") if isinstance(value, dict) else value
                if isinstance(content, bytes):
                    cells.append(Source(place, spool.add([content])))
                else:
                    cells.append(_cell(place, value))
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features") or {}
    return DataTable(name, columns, class_names=_class_names(features))


def _class_names(features: Mapping[str, Any]) -> dict[str, Sequence[str]]:
    """Return the names of each `ClassLabel` column, from features as `datasets` serialises them."""
    class_names = {}
    for heading, feature in features.items():
        if isinstance(feature, list) and feature:
            feature = feature[0]
        if isinstance(feature, dict):
            feature = feature.get("feature", feature)  # a list of labels
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            class_names[heading] = list(map(str, feature.get("names") or ()))
    return {heading: names for heading, names in class_names.items() if names}
