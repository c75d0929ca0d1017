"""Write the schemas in this folder from the code: `make schemas`."""

import json
from pathlib import Path

import msgspec

from runstore.events import EVENTS
from runstore.history.format.commit import Commit
from runstore.history.format.generations import GenerationPointer
from runstore.history.format.parquet import SCHEMAS
from runstore.history.format.store_events import STORE_EVENTS
from runstore.values.state.nodes import Document

HERE = Path(__file__).parent


def generate() -> dict[str, str]:
    """The text of each file, by its path in this folder."""
    types: dict[str, object] = {f"events/{tag}": kind for tag, kind in EVENTS.items()}
    types |= {f"store-events/{tag}": kind for tag, kind in STORE_EVENTS.items()}
    types |= {"commit": Commit, "fate": GenerationPointer, "manifest": Document}
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    documents = {name: dialect | msgspec.json.schema(kind) for name, kind in types.items()}
    for name, schema in SCHEMAS.items():
        columns = [
            {
                "name": field.name,
                "type": str(getattr(field.type, "value_type", field.type)).removeprefix("large_"),
                "nullable": field.nullable,
                "description": field.metadata[b"doc"].decode(),
            }
            for field in schema
        ]
        documents[f"tables/{name}"] = {"table": name, "columns": columns}
    return {f"{name}.json": json.dumps(text, indent=2) + "\n" for name, text in documents.items()}


if __name__ == "__main__":
    for stale in HERE.rglob("*.json"):
        stale.unlink()
    for name, text in generate().items():
        (HERE / name).parent.mkdir(exist_ok=True)
        (HERE / name).write_text(text)
