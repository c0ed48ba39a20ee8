import math
import os
import pickle
import queue
import time
from contextlib import ExitStack
from datetime import timedelta

import pytest

import tenure
from servers import wait_until
from support import until_use, use
from tenure._calls import wait_for


def test_threads_take_turns_with_rising_tokens(client, pool):
    claim, tokens, inside = client.lock("k", wait=None), [], []

    def work(_):
        with claim as guard:
            inside.append(guard)
            time.sleep(0.001)
            tokens.append(guard.token)
            assert inside == [guard]
            inside.clear()

    list(pool.map(work, range(100)))
    assert tokens == sorted(set(tokens))
    assert len(tokens) == 100
    assert use(client, "k") == (0, 0)


def test_a_timeout_names_the_holder_and_survives_pickling(client, other):
    seen = []
    with other.lock("k", label="billing") as guard:
        with pytest.raises(TimeoutError, match="billing@") as raised:
            client.lock("k", wait=timedelta(seconds=1), on_wait=seen.append).acquire()
        assert client.try_lock("k") is None
    error = pickle.loads(pickle.dumps(raised.value))
    assert type(error) is tenure.TimedOut
    assert (error.kind, error.retryable, str(error)) == ("timed_out", True, str(raised.value))
    assert (error.blocker.key, error.blocker.obstacle) == ("k", "conflict")
    rival = error.blocker.rival
    assert (rival.token, rival.holds, rival.label) == (guard.token, True, "billing")
    assert rival.origin.pid == os.getpid()
    assert [str(blocker).split("@")[0] for blocker in seen] == ["billing"]


def test_a_failing_wait_callback_leaves_no_waiter(client, other):
    with other.lock("k"):
        with pytest.raises(ZeroDivisionError) as kept:
            client.lock("k", wait=math.inf, on_wait=lambda _: 1 / 0).acquire()
        until_use(other, "k", 1, 0)
        assert kept.traceback


def test_an_exception_passes_through_and_releases(client):
    with pytest.raises(KeyError), client.lock("k") as guard:
        raise KeyError
    assert not guard.is_held()
    assert use(client, "k") == (0, 0)


def test_readers_share_and_a_downgrade_lets_them_in(client, other, pool):
    with client.lock_all(["b", "a"], shared_keys=["c"]) as guard:
        assert [guard.mode_of(key) for key in "acd"] == ["exclusive", "shared", None]
        assert [guard.token_of(key) for key in "ad"] == [guard.token, None]
        other.lock("c", shared=True, wait=0).acquire().release()
        reader = pool.submit(other.lock("a", shared=True, wait=None).acquire)
        until_use(other, "a", 1, 1)
        guard.downgrade()
        with reader.result():
            assert use(other, "a") == (2, 0)


def test_a_guard_can_be_released_early_but_only_once(client):
    with client.try_lock("k") as guard:
        assert 0 < guard.time_left() <= 10
        guard.release()
        assert (guard.is_held(), guard.time_left(), guard.lost()) == (False, 0, None)
    for late in guard.release, guard.verify, guard.downgrade, guard.__enter__:
        with pytest.raises(tenure.NotHeld, match="released"):
            late()


def test_a_dropped_guard_is_released_with_a_warning(client):
    with pytest.warns(RuntimeWarning, match="was dropped, and so released"):
        client.lock("k").acquire()
    until_use(client, "k", 0, 0)


def test_a_revoked_holder_is_told_in_every_way(client, other, pool):
    told = queue.Queue()

    def body():
        with client.lock("k") as guard:
            guard.add_lost_callback(told.put)
            waiting = pool.submit(guard.lost)
            assert guard.lost(timeout=0.01) is None
            assert other.revoke("k") == [guard.token]
            assert isinstance(waiting.result(), tenure.Lost)
            assert not guard.is_held()
            with pytest.raises(tenure.Lost):
                guard.verify()
            with pytest.raises(tenure.Lost):
                guard.deadline_after(0)
            with pytest.raises(tenure.NotHeld):
                guard.extend(5)

    with pytest.raises(tenure.Lost, match="revoked"):
        body()
    assert "revoked" in str(told.get(timeout=30))
    until_use(other, "k", 0, 0)


def test_a_loss_is_told_even_if_the_claim_is_given_up_first(client, other):
    guard = client.lock("k").acquire()
    # What the thread of a callback would wait on, had it been slow to start.
    lost = guard._hold.lost()
    other.revoke("k")
    wait_until("the loss", lambda: not guard.is_held())
    with pytest.raises(tenure.NotHeld):
        guard.release()
    assert "revoked" in str(wait_for(lost))


def test_a_release_ends_the_wait_for_a_loss_and_is_confirmed(client, pool):
    guard = client.lock("k").acquire()
    calls = [pool.submit(guard.lost), pool.submit(guard.deadline_after, guard.deadline() + 999)]
    assert client.check("k", guard.token)
    guard.release()
    assert not client.check("k", guard.token)
    assert calls[0].result() is None
    assert isinstance(calls[1].exception(), tenure.NotHeld)


def test_a_lease_ends_unless_it_is_extended(client):
    with client.lock("long", lease=5) as guard:
        before = guard.deadline()
        assert before - time.clock_gettime(time.CLOCK_BOOTTIME) <= 5
        guard.extend(60)
        assert guard.deadline_after(before) > before
    guard = client.lock("short", lease=3).acquire()
    assert "lease" in str(guard.lost())
    with pytest.raises(tenure.NotHeld):
        guard.release()


def test_a_minimum_hold_outlasts_the_release(client):
    client.lock("k", hold_at_least=60).acquire().release()
    assert client.try_lock("k") is None
    assert client.show("k")[0].holders[0].lingering


def test_a_detached_claim_outlives_its_client(client, other):
    claim = client.lock("k", lease=60).detach(request_id="deploy")
    client.close()
    assert other.lock("k", lease=60).detach(request_id="deploy").handle == claim.handle
    assert claim.handle not in repr(claim)
    assert 0 < claim.lease_left() <= 60 < other.extend(claim.handle, 600) <= 600
    assert other.check("k", claim.token)
    other.release(claim.handle)
    with pytest.raises(tenure.NotHeld):
        other.release(claim.handle)


def test_closing_loses_guards_and_fails_later_calls(client, other):
    guard = client.lock("k").acquire()
    client.close()
    client.close()
    assert isinstance(guard.lost(), tenure.Lost)
    assert use(other, "k") == (0, 0)
    with pytest.raises(tenure.Unavailable, match="closed"):
        client.lock("k").acquire()


def test_one_claim_serves_generators_that_change_threads(client, pool):
    claim = client.semaphore("s", 5)

    def dependency():
        with claim as permit:
            yield permit

    first, second = dependency(), dependency()
    permits = [next(first), next(second)]
    pool.submit(list, first).result()
    assert [permit.is_held() for permit in permits] == [False, True]
    second.close()
    assert not permits[1].is_held()


def test_one_claim_serves_the_exit_stacks_of_several_threads(client, pool):
    claim, stack = client.lock("k", shared=True), ExitStack()
    theirs = pool.submit(stack.enter_context, claim).result()
    with ExitStack() as own:
        ours = own.enter_context(claim)
    assert (ours.is_held(), theirs.is_held()) == (False, True)
    stack.close()
    assert not theirs.is_held()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: c.lock(""), tenure.Invalid, "the key is empty"),
        (lambda c: c.lock("a\nb"), ValueError, "control character"),
        (lambda c: c.lock("é" * 513), tenure.Invalid, "1026 bytes"),
        (lambda c: c.lock("\ud800"), UnicodeEncodeError, "surrogates"),
        (lambda c: c.lock(42), TypeError, "str"),
        (lambda c: c.lock_all("abc"), TypeError, r"\['abc'\]"),
        (lambda c: c.lock_all([]), tenure.Invalid, "keys"),
        (lambda c: c.lock_all(map(str, range(1001))), tenure.Invalid, "1001"),
        (lambda c: c.lock("k", wait=-1), tenure.Invalid, "0 or more"),
        (lambda c: c.lock("k", lease=math.nan), tenure.Invalid, "finite"),
        (lambda c: c.lock("k", wait="5s"), TypeError, "str"),
        (lambda c: c.lock("k", wait=1e18).acquire(), tenure.Invalid, "wait"),
        (lambda c: c.lock("k", timeout=5), TypeError, "timeout"),
        (lambda c: c.lock("k", on_lost="kill"), tenure.Invalid, "finish"),
        (lambda c: c.lock("k").detach(), tenure.Invalid, "needs a lease"),
        (lambda c: c.semaphore("s", -1), tenure.Invalid, "-1 is negative"),
        (lambda c: c.semaphore("s", 2**32), tenure.Invalid, "too large"),
        (lambda c: c.semaphore("s", 0).acquire(), tenure.Invalid, "at least 1"),
        (lambda c: c.semaphore("s", 5, quota=1), tenure.Invalid, "needs a tenant"),
        (lambda c: c.stock().add({"a": 1.5}), TypeError, "float"),
        (lambda c: c.stock().add({"a": -1}), tenure.Invalid, "negative"),
        (lambda c: c.stock().add("ab"), TypeError, "counts"),
        (lambda c: c.release("secret"), tenure.Invalid, "not a handle"),
        (lambda c: pickle.dumps(c), TypeError, "pass its URL"),
        (lambda _: tenure.Client("local://", timeout=1), TypeError, "timeout"),
        (lambda _: tenure.Client("local://", tls_cert="a"), tenure.Invalid, "go together"),
        (lambda _: tenure.Client("local://", secret="a", secret_file="b"), tenure.Invalid, "both"),
        (lambda _: tenure.connect("localhost"), tenure.Invalid, "no scheme"),
        (lambda _: tenure.Client("local://", ttl=0.1), tenure.Invalid, "ttl"),
        (lambda _: tenure.Client("local://", fallback="local"), tenure.Invalid, "replicas"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(tenure.connect("local://"))
