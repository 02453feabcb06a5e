"""How a separate tool hands its figures to the section `tools`, which saves them with the other results."""

import json
import os

VARIABLE = "BENCHMARK_FIGURES"


def record(case: str, cells: dict[str, float | str]) -> None:
    """Add a row to the tool's table, with a value for each column. A tool that is run by itself only prints."""
    if path := os.environ.get(VARIABLE):
        with open(path, "a") as file:
            print(json.dumps([case, cells]), file=file)
