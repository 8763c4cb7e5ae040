"""Keeps the benchmarks' figures, in one file for each benchmark, and lays them out as tables."""

import hashlib
import json
from collections import defaultdict
from typing import NamedTuple


class Result(NamedTuple):
    """A Result is what one benchmark reported."""

    name: str
    position: int  # in the order of collection, which is the order of the tables' rows
    rows: list  # each is a table's name, a row's label, and figures by column
    missed: str | None  # the message of the assertion that failed


def path_of(folder, name):
    return folder / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.json"


def save(folder, result):
    path_of(folder, result.name).write_text(json.dumps(result), encoding="utf-8")


def load(folder):
    return [Result(*json.loads(path.read_bytes())) for path in folder.glob("*.json")]


def tables_of(results):
    """Returns figures by table, row and column. Several benchmarks may fill the columns of one row."""
    tables = defaultdict(lambda: defaultdict(dict))
    for result in sorted(results, key=lambda result: result.position):
        for table, label, figures in result.rows:
            row = tables[table][label]
            if twice := row.keys() & figures.keys():
                raise ValueError(f"{result.name} reports {sorted(twice)} again for {label!r} in {table!r}.")
            row.update(figures)
    return dict(tables)


def markdown(rows, heading):
    """Returns a table. `heading` stands over the rows' labels."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    lines = [[heading, *columns]]
    lines += [[label, *(row.get(column, "") for column in columns)] for label, row in rows.items()]
    header, *body = ("| " + " | ".join(map(str, line)) + " |" for line in lines)
    return "\n".join([header, "|---" * len(lines[0]) + "|", *body])
