"""Tables of images and labels: the formats that they come in, and what their columns mean."""

from cambium.data.tables.table import HEADINGS
from cambium.data.tables.text import DELIMITERS, HEADER_LINES

__all__ = ["DELIMITERS", "HEADER_LINES", "HEADINGS"]
