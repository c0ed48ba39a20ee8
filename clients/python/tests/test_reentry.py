import asyncio
import contextlib
import contextvars
import enum
import inspect
import subprocess
import sys
import uuid
from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path

import pytest

import tenure
from support import use


def can_take(client, key):
    if guard := client.try_lock(key):
        guard.release()
    return guard is not None


def test_a_body_re_enters_and_asks_only_for_what_it_lacks(client):
    with client.lock("a") as outer:
        with client.lock_all(["a", "b"], wait=0) as inner:
            assert inner.token_of("a") == outer.token < inner.token_of("b")
            assert tenure.current() is inner
        assert tenure.current() is outer
        assert (use(client, "a"), use(client, "b")) == ((1, 0), (0, 0))
    with pytest.raises(tenure.NotHeld, match="no claim"):
        tenure.current()


def test_a_thread_is_no_owner(client):
    guard = client.lock("k").acquire()
    assert not can_take(client, "k")
    with guard:
        assert can_take(client, "k")


def test_other_threads_re_enter_only_when_given_the_owner(client, pool):
    with client.lock("k"):
        assert not pool.submit(contextvars.copy_context().run, can_take, client, "k").result()
        assert pool.submit(tenure.Owner.current().call, can_take, client, "k").result()


def test_tasks_re_enter_only_when_given_the_owner(aio, client):
    async def try_it():
        return can_take(client, "k")

    async def main():
        async with aio.lock("k"):
            assert await try_it()
            assert not await asyncio.create_task(try_it())
            assert not await asyncio.to_thread(can_take, client, "k")
            assert await asyncio.create_task(tenure.Owner.current().run(try_it()))

    asyncio.run(main())


def test_bodies_side_by_side_under_one_owner_exclude_each_other(client, pool):
    with client.lock("a"):
        owner = tenure.Owner.current()
        with client.lock("b"):
            assert not pool.submit(owner.call, can_take, client, "b").result()


def test_a_generator_re_enters_but_lends_its_owner_only_as_a_context_manager(client):
    def steps(key):
        with client.lock(key):
            yield can_take(client, key)
            yield can_take(client, key)

    first, second = steps("a"), steps("b")
    assert [next(first), next(second), next(first)] == [True] * 3
    with client.lock("later"):
        assert next(second)
    assert not can_take(client, "a")
    assert not can_take(client, "b")
    assert list(first) == list(second) == []

    @contextlib.contextmanager
    def holding():
        with client.lock("c"):
            yield

    with holding():
        assert can_take(client, "c")


def test_an_explicit_owner_keeps_a_key_until_its_last_guard_goes(client):
    owner = tenure.Owner()
    first, second = (client.lock("k", owner=owner, wait=0).acquire() for _ in range(2))
    first.release()
    assert client.check("k", second.token)
    second.release()
    assert use(client, "k") == (0, 0)


def test_exclusive_inside_shared_is_a_deadlock(client):
    with client.lock("k", shared=True), pytest.raises(tenure.Deadlock):
        client.lock("k").acquire()


def test_permits_do_not_re_enter_and_do_not_hide_the_owner(client):
    with client.lock("k"), client.semaphore("s", 1):
        assert can_take(client, "k")
        with pytest.raises(tenure.CapacityFull):
            client.semaphore("s", 1, wait=0).acquire()


@dataclass
class Order:
    id: int


def test_a_locked_function_makes_its_key_of_its_arguments(client):
    @client.locked("ship:{order.id:03}:{warehouse}", label="to {warehouse}", wait=0)
    def ship(order, warehouse="north", again=True):
        """Ships."""
        [key] = client.list()
        assert key.holders[0].token == tenure.current().token
        return ship(order, again=False) if again else (key.key, key.holders[0].label)

    assert ship(Order(7)) == ("ship:007:north", "to north")
    assert ship.__doc__ == "Ships."
    assert list(client.list()) == []


def test_keys_come_from_a_list_a_function_or_the_name(client):
    def held():
        return [(key.key, key.holders[0].mode) for key in client.list()]

    class Shop:
        name = "{x}"

        @client.locked(["a:{self.name}", "b:{{"], shared=True)
        def listed(self):
            return held()

        @client.locked(lambda self, *skus: (f"sku:{sku}" for sku in skus))
        def built(self, *skus):
            return held()

        @client.locked()
        def named(self):
            return held()

    assert Shop().listed() == [("a:{x}", "shared"), ("b:{", "shared")]
    assert Shop().built(2, 1) == [("sku:1", "exclusive"), ("sku:2", "exclusive")]
    assert Shop().named() == [(f"{__name__}.{Shop.named.__qualname__}", "exclusive")]
    with pytest.raises(tenure.Invalid):
        Shop().built()


def test_async_functions_take_turns_and_re_enter(client):
    steps = []

    @client.locked("k", wait=None)
    async def work(name, depth):
        steps.append(name)
        await asyncio.sleep(0)
        if depth:
            await work(name, depth - 1)

    async def main():
        await asyncio.gather(work("a", 2), work("b", 2))

    assert inspect.iscoroutinefunction(work)
    asyncio.run(main())
    assert "".join(steps) == "aaabbb"


def test_a_limited_function_counts_against_its_tenant(aio):
    @aio.limited("exports", 10, tenant="{customer}", quota=3, permits=lambda customer, n: n, wait=0)
    def export(customer, n):
        return tenure.current().tenant, tenure.current().permits

    assert export("acme", 2) == ("acme", 2)
    with pytest.raises(tenure.TenantQuota):
        export("acme", 4)


def test_a_decorator_refuses_what_it_could_not_protect(client):
    def generator():
        yield

    async def coroutine():
        pass

    with pytest.raises(tenure.Invalid, match="'oder', which is no parameter"):
        client.locked("k:{oder.id}")(lambda order: None)
    with pytest.raises(TypeError, match="timeout"):
        client.locked("k", timeout=1)
    for lazy in generator, contextlib.contextmanager(generator):
        with pytest.raises(TypeError, match="yield after the release"):
            client.locked("k")(lazy)
    with pytest.raises(TypeError, match="run after the release"):
        client.locked("k")(lambda: coroutine())()
    with pytest.raises(tenure.Invalid, match="no default key"):
        client.locked()(Order)
    with pytest.raises(TypeError, match="above"):
        client.locked("k")(staticmethod(len))


class Tagged:
    def __str__(self):
        return ",".join({"a", "b"})


def test_only_values_with_one_text_in_every_process_go_in_a_key(client):
    def key_of(template, value):
        return client.locked(template)(lambda it: next(client.list()).key)(value)

    for varying in object(), len, {"a", "b"}, [[[[[{"a", "b"}]]]]], Order(object()), Tagged():
        for template in "k:{it}", "k:{it!s}":
            with pytest.raises(tenure.Invalid, match="may differ between processes"):
                key_of(template, varying)
    with pytest.raises(tenure.Invalid, match="!r may differ"):
        key_of("k:{it!r}", "a")
    for plain in None, True, 1.5, Decimal("1.50"), uuid.uuid4(), date(2027, 1, 2), Path("a/b"):
        assert key_of("k:{it}", plain) == f"k:{plain}"

    noon = datetime(2027, 1, 2, 12, tzinfo=timezone(timedelta(hours=9)))
    assert key_of("k:{it:%Y-%m-%d %H}", noon) == "k:2027-01-02 03"
    for template, value in ("{it:%b}", noon), ("{it:%s}", noon), ("{it:n}", 1000):
        with pytest.raises(tenure.Invalid, match="depends on the locale"):
            key_of(template, value)

    class Colour(str, enum.Enum):
        RED = "red"

    class Name(Tagged, str):
        pass

    assert [key_of("k:{it}", it) for it in (Colour.RED, Name("red"))] == ["k:red"] * 2


def test_a_label_may_show_any_value(client):
    @client.locked("k", label="for {order}")
    def label(order):
        return client.show("k")[0].holders[0].label

    assert label(Order(7)) == "for Order(id=7)"


SCRIPT = """
import tenure
client = tenure.Client("local://")

@client.locked()
def job():
    return next(client.list()).key

print(job())
"""


@pytest.fixture
def python(tmp_path):
    """Runs Python beside the package `app`, which has the module `jobs`."""
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__init__.py").touch()
    (tmp_path / "app/jobs.py").write_text(SCRIPT)
    return lambda *how: subprocess.run(
        [sys.executable, *how], cwd=tmp_path, text=True, capture_output=True
    )


SPAWNED = """
import multiprocessing, sys
sys.modules["__main__"].__file__ = "app/jobs.py"
multiprocessing.get_context("spawn").Process().start()
"""


@pytest.mark.parametrize(
    "how",
    [
        ["app/jobs.py"],
        ["-m", "app.jobs"],
        ["-c", "import app.jobs"],
        ["-c", "import sys; sys.path.append('app'); import jobs"],
        ["-m", "cProfile", "-o", "profile", "app/jobs.py"],
        ["-c", "import runpy; runpy.run_path('app/jobs.py')"],
        ["-c", SPAWNED],
    ],
)
def test_a_default_key_is_the_same_however_its_file_is_reached(python, how):
    assert python(*how).stdout == "jobs.job\n"


def test_two_functions_of_one_client_cannot_share_a_default_key(client, other):
    def job_in(file):
        return eval("lambda: None", {"__file__": file})

    client.locked()(job_in("app/jobs.py"))
    client.locked()(job_in("app/jobs.py"))
    other.locked()(job_in("mail/jobs.py"))
    with pytest.raises(tenure.Invalid, match=r"would share the default key 'jobs\.<lambda>'"):
        client.locked()(job_in("mail/jobs.py"))


def test_a_decorator_without_parentheses_is_refused(client):
    with pytest.raises(TypeError, match="parentheses"):
        client.locked(lambda order: None)(Order(1))
