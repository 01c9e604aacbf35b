"""An order of about 1 KB, as users would pass one to a step."""

import msgspec
import pydantic


class Line(msgspec.Struct):
    sku: str
    quantity: int
    price: float
    note: str


class Order(msgspec.Struct):
    id: int
    customer: str
    lines: list[Line]


class LineModel(pydantic.BaseModel):
    sku: str
    quantity: int
    price: float
    note: str


class OrderModel(pydantic.BaseModel):
    id: int
    customer: str
    lines: list[LineModel]


_LINES = [Line(f"SKU-{i:08}", i, i * 1.5, "n" * 50) for i in range(10)]
_LINE_MODELS = [LineModel(**msgspec.structs.asdict(line)) for line in _LINES]


def order(id):
    return Order(id, "buyer@example.com", _LINES)


def order_model(id):
    return OrderModel(id=id, customer="buyer@example.com", lines=_LINE_MODELS)
