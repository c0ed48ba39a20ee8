import subprocess

import pytest

import tenure
from servers import TENURE, Cluster, free_port
from support import until_use


def test_a_permit_knows_its_terms_and_a_refusal_its_cause(client):
    with client.semaphore("s", 3, permits=2, tenant="acme", quota=2, id="job") as permit:
        facts = permit.id, permit.key, permit.tenant, permit.permits, permit.capacity
        assert facts == ("job", "s", "acme", 2, 3)
        assert not permit.is_degraded()
        [holder] = client.show("s")[0].holders
        assert (holder.token, holder.permits, holder.tenant, holder.id) == (
            permit.token,
            2,
            "acme",
            "job",
        )
        with pytest.raises(tenure.TenantQuota):
            client.semaphore("s", 3, tenant="acme", quota=2, wait=0).acquire()
        with pytest.raises(tenure.CapacityFull) as raised:
            client.semaphore("s", 3, permits=2, wait=0).acquire()
    blocker = raised.value.blocker
    assert (blocker.obstacle, blocker.used, blocker.limit) == ("capacity", 2, 3)


def test_an_operator_overrides_callers(client):
    client.set_semaphore("s", 4, default_quota=1, quotas={"acme": 3})
    assert client.semaphore("s", 99, tenant="acme", lease=60).detach().capacity == 4
    assert client.semaphore_info("s", tenant="acme") == tenure.SemaphoreInfo(
        key="s",
        usage=tenure.Usage(limit=4, set_by="operator", used=1, free=3, waiting=0),
        tenants={"acme": tenure.Usage(limit=3, set_by="operator", used=1, free=2, waiting=0)},
        more_tenants=False,
        limits=tenure.SemaphoreLimits(capacity=4, default_quota=1, quotas={"acme": 3}),
    )
    client.unset_semaphore("s")
    assert client.semaphore_info("s").usage.set_by == "callers"


def test_a_fallback_admits_a_share_and_says_so(caplog):
    causes, url = [], f"tenure://127.0.0.1:{free_port()}"
    with pytest.raises(tenure.Unavailable):
        tenure.connect(url)
    with tenure.connect(url, fallback="local", replicas=4, on_fallback=causes.append) as client:
        claim = client.semaphore("s", 4, wait=0)
        with claim as permit:
            assert (permit.is_degraded(), permit.token, permit.capacity) == (True, None, 1)
            with pytest.raises(tenure.CapacityFull):
                claim.acquire()
    assert [type(cause) for cause in causes] == [tenure.Unavailable]
    assert "falling back" in caplog.text


def test_python_and_rust_share_a_semaphore_while_the_leader_is_killed(fleet, pool):
    cluster = Cluster(fleet, 3)
    run = [TENURE, "--url", cluster.url, "run", "--capacity", "2", "gpu", "--", "cat"]

    def start_rust():
        process = subprocess.Popen(run, stdin=subprocess.PIPE)
        fleet.enter_context(process)
        fleet.callback(process.kill)
        return process

    with tenure.connect(cluster.url) as client:
        claim = client.semaphore("gpu", 2, wait=None)
        rust_holder, python_holder = start_rust(), claim.acquire()
        until_use(client, "gpu", 2, 0)
        rust_waiter = start_rust()
        until_use(client, "gpu", 2, 1)
        python_waiter = pool.submit(claim.acquire)
        until_use(client, "gpu", 2, 2)

        cluster.leader().kill()
        python_holder.deadline_after(python_holder.deadline())
        until_use(client, "gpu", 2, 2)

        # Each permit crosses to the other language, in the order of the queue.
        python_holder.release()
        until_use(client, "gpu", 2, 1)
        pids = {holder.origin.pid for holder in client.show("gpu")[0].holders}
        assert pids == {rust_holder.pid, rust_waiter.pid}
        assert not python_waiter.done()
        rust_holder.stdin.close()
        with python_waiter.result():
            rust_waiter.stdin.close()
            assert (rust_holder.wait(), rust_waiter.wait()) == (0, 0)
        until_use(client, "gpu", 0, 0)
