"""A pydantic model that has gained private attributes since it was stored."""

from pydantic import BaseModel, PrivateAttr

from affidavit.contracts.values.stored.decoder import decode
from affidavit.contracts.values.stored.encoder import encode


def test_new_private_attributes_get_the_defaults_that_pydantic_would_give():
    class Order(BaseModel):
        cents: int

    stored = encode(Order(cents=5), Order)

    class Order(BaseModel, extra="allow"):
        cents: int
        fee: int = 2
        _tries: int = 1
        _notes: list = PrivateAttr(default_factory=list)
        _total: int = PrivateAttr(default_factory=lambda known: known["cents"] + known["fee"])

    order = decode(stored, Order)
    assert (order, order._total) == (Order(cents=5), 7)
