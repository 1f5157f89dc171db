"""Tables in JSON: lists of records, JSON Lines, and Label Studio's tasks."""

import io
import json
from typing import Any

from cambium.data.decoding import is_image_name
from cambium.data.listing import Document
from cambium.data.tables.table import Table
from cambium.data.tables.text import LIMIT
from cambium.errors import CambiumError

SUFFIXES = (".json", ".jsonl", ".ndjson")


class OtherJsonError(CambiumError):
    """A file is sound JSON, but no list of images."""


def parse_json(document: Document) -> Any:
    """Parse a JSON file. JSON Lines give a list, whatever the file's extension."""
    text = document.text(*LIMIT)
    try:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
        records = []
        for number, line in enumerate(io.StringIO(text, newline=None), 1):
            try:
                if line.strip():
                    records.append(json.loads(line))
            except json.JSONDecodeError as error:
                raise ValueError(f"{error.msg} in line {number}") from None
        return records
    except (ValueError, RecursionError) as error:
        raise CambiumError(f"{document} is not valid JSON: {error}.") from None


def read_json_table(document: Document) -> Table:
    content = parse_json(document)
    if isinstance(content, dict) and content and all(map(is_image_name, content)):
        content = [{"path": path, "label": label} for path, label in content.items()]
    elif isinstance(content, dict) and document.suffix != ".json":
        content = [content]  # JSON Lines of one line
    if not isinstance(content, list) or not all(isinstance(each, dict) for each in content):
        raise OtherJsonError(
            f"{document} is JSON of an unsupported layout. Cambium reads a list of records with "
            "a path and a label each, Label Studio's exports, and COCO."
        )
    if content and all(isinstance(each.get("data"), dict) for each in content):
        try:
            content = [_flatten_task(document, task) for task in content]
        except (AttributeError, KeyError, TypeError) as error:
            raise CambiumError(f"{document} is not as Label Studio writes it: {error!r}.") from None
        content = [row for rows in content for row in rows]
    return Table.from_records(document.path, content)


def _flatten_task(document: Document, task: dict[str, Any]) -> list[dict[str, Any]]:
    """Give a Label Studio task a row for each annotation, as its JSON-MIN export does.

    Predictions are a model's guesses, and skipped annotations are none, so neither gives a label.
    """
    annotations = task.get("annotations") or task.get("completions") or []
    annotations = [each for each in annotations if not each.get("was_cancelled")]
    annotations = [each for each in annotations if each.get("ground_truth")] or annotations
    rows = []
    for annotation in annotations:
        row = {**task["data"], "annotation_id": annotation.get("id", "")}
        for result in annotation.get("result") or []:
            value = result.get("value", {})
            if "x" in value or "points" in value or "rle" in value:
                raise CambiumError(
                    f"{document} labels regions. Export them from Label Studio as COCO or YOLO."
                )
            if "choices" in value:
                row[str(result.get("from_name") or "choice")] = value["choices"]
            elif "taxonomy" in value:
                row[str(result.get("from_name") or "choice")] = [
                    path[-1] for path in value["taxonomy"]
                ]
        rows.append(row)
    return rows or [{**task["data"], "annotation_id": ""}]
