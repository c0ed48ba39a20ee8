"""Every scheme of URL but tenures://, which has its own file, against its real server."""

import asyncio

import pytest

import servers
import tenure
from support import until_use


def url_of(scheme, fleet):
    kind, _, variant = scheme.partition("+")
    tls = kind in ("rediss", "etcds")
    options = f"?{servers.certificates(fleet.dir)}" if tls else ""
    match kind, variant:
        case "local", _:
            place = ""
        case "tenure", _:
            place = servers.addresses(servers.Cluster(fleet, 1).nodes)
        case "zookeeper", _:
            place = servers.addresses(servers.zookeeper(fleet, 1))
        case "etcd" | "etcds", _:
            place = servers.addresses(servers.etcd(fleet, 1, tls))
        case _, "sentinel":
            place = f"{servers.redis_sentinel(fleet, tls).address}/main"
        case _, "cluster":
            place = servers.redis_cluster(fleet, tls).address
        case _:
            place = servers.redis(fleet, tls=tls).address
    return f"{scheme}://{place}{options}"


REDIS = [
    kind + variant for kind in ("redis", "rediss") for variant in ("", "+sentinel", "+cluster")
]


@pytest.mark.parametrize("scheme", ["tenure", "local", *REDIS, "etcd", "etcds", "zookeeper"])
def test_the_main_calls_work(scheme, fleet, pool):
    with tenure.connect(url_of(scheme, fleet)) as client:

        async def take_over():
            async with client.election("k").campaign("next") as guard:
                return guard.token, (await client.as_async().election("k").leader()).value

        with client.lock("k") as first:
            waiter = pool.submit(asyncio.run, take_over())
            until_use(client, "k", 1, 1)
        token, leader = waiter.result()
        assert (token > first.token, leader) == (True, "next")

        permit = client.semaphore("s", 1).acquire()
        with pytest.raises(tenure.CapacityFull):
            client.semaphore("s", 1, wait=0).acquire()
        client.revoke("s")
        assert isinstance(permit.lost(), tenure.Lost)

        if client.capabilities().stock:
            assert client.stock().add({"a": 1}) == [tenure.StockLevel("a", 1, 0)]
        else:
            with pytest.raises(tenure.Unsupported):
                client.stock().add({"a": 1})


def test_a_password_is_sent_and_never_shown(fleet):
    address = servers.redis(fleet, "--requirepass", "p@ss").address
    with tenure.connect(f"redis://:p%40ss@{address}") as client, client.lock("k") as guard:
        assert guard.is_held()
        assert "p%40ss" not in repr((client, vars(client), guard))
    with pytest.raises(tenure.Denied) as raised:
        tenure.connect(f"redis://:hunter2@{address}")
    assert "hunter2" not in repr(raised.value)


def test_the_url_defaults_to_the_environment(monkeypatch):
    monkeypatch.setenv("TENURE_URL", "local://")
    assert tenure.connect().capabilities().name == "local"
    monkeypatch.delenv("TENURE_URL")
    with pytest.raises(tenure.Invalid, match="TENURE_URL"):
        tenure.connect()
