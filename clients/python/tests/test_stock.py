import pytest

import tenure
from tenure import StockLevel


def test_counts_change_as_a_batch_and_once_for_an_id(client):
    stock = client.stock()
    for _ in range(2):
        assert stock.add([("b", 1), ("a", 5), ("b", 1)], request_id="delivery") == [
            StockLevel("a", available=5, reserved=0),
            StockLevel("b", available=2, reserved=0),
        ]
    with pytest.raises(tenure.OutOfStock) as raised:
        stock.subtract({"a": 1, "b": 3})
    assert raised.value.shortage == tenure.Shortage(3, StockLevel("b", 2, 0))
    stock.subtract({"a": 1})
    stock.set({"b": 0})
    assert [level.available for level in stock.get_all(["b", "a"])] == [0, 4]
    stock.remove({"b"})
    with pytest.raises(LookupError):
        stock.get("b")


def test_a_reservation_settles_once(client):
    stock = client.stock()
    stock.add({"a": 5})
    sold, returned = stock.reserve({"a": 2}, id="sold"), stock.reserve({"a": 1}, expires_in=60)
    assert (sold.id, sold.items, sold.state) == ("sold", {"a": 2}, "reserved")
    assert returned.expires_in <= 60 < sold.expires_in
    stock.extend(returned.id, 600)
    stock.extend_all([sold.id], 3600)
    assert 60 < stock.reservation(returned.id).expires_in <= 600
    assert stock.reservation("sold").expires_in > 900
    assert (stock.confirm("sold"), stock.confirm_all(["sold"])) == (True, [False])
    assert (stock.cancel_all([returned.id]), stock.cancel(returned.id)) == ([True], False)
    with pytest.raises(tenure.AlreadyConfirmed):
        stock.cancel("sold")
    with pytest.raises(tenure.Cancelled):
        stock.confirm(returned.id)
    assert stock.get("a") == StockLevel("a", 3, 0)


def test_a_reservation_expires(client):
    stock = client.stock()
    with client.watch("a") as changes:
        stock.add({"a": 1})
        stock.reserve({"a": 1}, id="late", expires_in=0.05)
        _added, *seen = (changes.next(timeout=30) for _ in range(3))
    assert [(it.what, it.reservation) for it in seen] == [("reserved", "late"), ("expired", "late")]
    with pytest.raises(tenure.Expired):
        stock.confirm("late")


def test_threads_never_oversell(client, pool):
    client.stock().add({"ticket": 50})
    buyers = [pool.submit(client.stock().reserve, {"ticket": 1}) for _ in range(80)]
    refusals = [buyer.exception() for buyer in buyers if buyer.exception()]
    assert [type(refusal) for refusal in refusals] == [tenure.OutOfStock] * 30
