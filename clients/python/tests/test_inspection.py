import os

import pytest

import tenure
from servers import Cluster, wait_until
from support import until_use


def test_a_listing_crosses_pages(client):
    keys = [f"k{number:04}" for number in range(1500)]
    with client.lock_all(keys[:1000]), client.lock_all(keys[1000:]), client.lock("other"):
        assert [key.key for key in client.list("k")] == keys


def test_a_watch_reports_changes_until_it_is_closed(client, pool):
    with client.watch("k") as changes:
        with pytest.raises(TimeoutError):
            changes.next(timeout=0.01)
        with client.lock("k", label="x") as guard:
            pass
        granted, released = next(changes), next(changes)
        rest = pool.submit(list, changes)
    assert (granted.key, granted.kind, granted.what) == ("k", "lock", "granted")
    assert (granted.claim.token, granted.claim.label) == (guard.token, "x")
    assert (released.what, rest.result()) == ("released", [])


def test_a_forced_revoke_frees_the_key_that_it_names(client):
    first, second = (client.lock("k", shared=True, lease=60).detach() for _ in range(2))
    assert client.revoke("k", token=first.token, force=True) == [first.token]
    [holder] = client.show("k")[0].holders
    assert (holder.token, holder.detached, holder.revoked) == (second.token, True, False)
    assert holder.age < holder.ends_in <= 60


def test_an_election_passes_to_the_next_candidate(client, other, pool):
    election = client.election("scheduler")
    with election.observe() as leaders:
        assert next(leaders) is None
        with election.campaign("a") as first:
            assert next(leaders) == election.leader()
            assert election.leader().origin.pid == os.getpid()
            waiting = pool.submit(other.election("scheduler").campaign("b").acquire)
            until_use(client, "scheduler", 1, 1)
        with waiting.result() as second:
            leader = next(filter(None, leaders))
            assert (leader.value, leader.token) == ("b", second.token)
            assert second.token > first.token


def test_without_a_quorum_guards_are_lost_and_stale_reads_work(fleet):
    cluster = Cluster(fleet, 3)
    with tenure.connect(cluster.url, ttl=3, connect_timeout=2) as client:
        # An attempt to open a session that was given up may leave one, until its ttl ends.
        wait_until("one session", lambda: client.status().sessions == 1)
        status = client.status()
        assert status.quorum
        assert [it.address for it in status.members] == [it.address for it in cluster.nodes]
        client.stock().add({"a": 1})
        guard, leader = client.lock("k").acquire(), cluster.leader()
        for node in cluster.nodes:
            if node is not leader:
                node.kill()
        assert "session" in str(guard.lost())
        assert not client.status().quorum
        assert client.stock().get("a", stale=True).available == 1
        assert [key.key for key in client.list("a", stale=True)] == ["a"]
        with pytest.raises(tenure.Unavailable):
            client.show("k")
