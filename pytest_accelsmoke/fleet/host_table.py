"""Tables of hosts, as a spreadsheet or a scheduler's command writes them: a header, then a row for each host."""

import csv
import re
from dataclasses import dataclass

from pytest_accelsmoke.errors import InputError

HOST_COLUMN = "host"

# The titles that the hosts' column may have, the surest first.
_HOST_TITLES = ("hostname", "hostnames", "host", "hosts", "nodename", "nodelist", "node", "nodes", "name")
_BLANK_OR_COMMENT = re.compile(r"""[\s,;"]*$|\s*(?:"?#|sep=.$)""")


@dataclass(frozen=True)
class Header:
    """The columns' titles in lower case, with HOST_COLUMN for the hosts'. A `delimiter` of None is any white space."""

    titles: list[str]
    delimiter: str | None

    def cells(self, line: str) -> dict[str, str]:
        return dict(zip(self.titles, _split(line, self.delimiter), strict=False))


def is_blank_or_comment(line: str, header: Header | None) -> bool:
    if line.lstrip().startswith(";") and not (header and header.delimiter == ";"):
        return True
    return _BLANK_OR_COMMENT.match(line) is not None


def read_header(line: str) -> Header | None:
    """Return the header that `line` is, or None if no cell of it is a title for hosts."""
    if "=" in line or re.search(r"\s[#;]", line):
        return None
    delimiter = max(",;\t", key=line.count) if re.search("[,;\t]", line) else None
    titles = [cell.lower() for cell in _split(line, delimiter)]
    plain = [re.sub(r"[ _-]", "", title) for title in titles]
    column = next((plain.index(title) for title in _HOST_TITLES if title in plain), None)
    # `node,tn01` and `node 8` are hosts.
    if column is None or any(re.search(r"(?<!ipv)[0-9\]]$", title) for title in titles):
        return None
    titles = ["" if title == HOST_COLUMN else title for title in titles]
    titles[column] = HOST_COLUMN
    return Header(titles, delimiter)


def _split(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        return [word.strip('"') for word in line.split()]
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error as error:
        raise InputError(f"this is not a row of a table: {error}") from None
