"""Finding what a framework may have filled in, by the schema that pydantic writes."""

from pydantic import BaseModel

from affidavit.integrations.frameworks.edits import ArgumentEditor


class Line(BaseModel):
    item: str
    count: int = 1
    extra: "Line | None" = None


class Order(BaseModel):
    lines: list[Line]
    express: bool = False


def test_defaults_are_found_at_any_depth():
    lines = [Line(item="pen", count=2, extra=Line(item="ink")), Line(item="pad")]
    editor = ArgumentEditor(schema=Order.model_json_schema)
    assert set(editor.defaulted(Order(lines=lines, express=True).model_dump())) == {
        ("lines", 0, "extra", "count"),
        ("lines", 0, "extra", "extra"),
        ("lines", 1, "count"),
        ("lines", 1, "extra"),
    }
