"""The GIL, signals, forks and the exit, each in a process of its own."""

import signal

import pytest

import tenure
from servers import free_port
from support import finished, until_use, use


def test_renewal_goes_on_while_the_gil_is_held(spawn, other):
    child = spawn("""
        import ctypes
        async def main():
            async with connect(ttl=4).lock("k") as guard:
                print(guard.token)
                # Unlike CDLL, this keeps the GIL, until the test writes.
                ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)
                print(guard.is_held())
        asyncio.run(main())
    """)
    token = int(child.stdout.readline())
    with pytest.raises(tenure.TimedOut):
        other.lock("k", wait=8.5).acquire()
    assert other.check("k", token)
    assert finished(child) == "True\n"


@pytest.mark.parametrize("wait", ["claim.acquire()", "asyncio.run(claim.__aenter__())"])
def test_ctrl_c_interrupts_a_wait_and_leaves_no_waiter(spawn, other, wait):
    with other.lock("k"):
        child = spawn(f"""
            import signal
            signal.signal(signal.SIGINT, signal.default_int_handler)
            claim = connect().lock("k", wait=None)
            try:
                {wait}
            except KeyboardInterrupt:
                print("interrupted")
                sys.stdin.read()
        """)
        until_use(other, "k", 1, 1)
        child.send_signal(signal.SIGINT)
        assert child.stdout.readline() == "interrupted\n"
        until_use(other, "k", 1, 0)
        finished(child)


def test_a_paused_holder_knows_at_once(spawn, other):
    child = spawn("""
        import signal
        guard = connect(ttl=2).lock("k").acquire()
        print(guard.token)
        os.kill(os.getpid(), signal.SIGSTOP)
        print(guard.is_held())
    """)
    token = int(child.stdout.readline())
    with other.lock("k", wait=None) as guard:
        assert guard.token > token
        child.send_signal(signal.SIGCONT)
        assert finished(child) == "False\n"


def test_a_forked_child_has_a_session_of_its_own(spawn):
    child = spawn("""
        client = connect()
        claim, changes = client.lock("free"), client.watch()
        async def own():
            async with claim:
                return client.show("free")[0].holders[0].origin.pid == os.getpid()
        with client.lock("k") as guard:
            if (pid := os.fork()) == 0:
                print(guard.is_held(), client.try_lock("k"), asyncio.run(own()))
                for inherited in guard.verify, guard.release, changes.next:
                    try:
                        inherited()
                    except tenure.Error as error:
                        print(type(error).__name__, "forked" in str(error))
                client.close()
                sys.exit()
            print(os.waitpid(pid, 0)[1], client.check("k", guard.token), asyncio.run(own()))
    """)
    assert finished(child).splitlines() == [
        "False None True",
        "Lost True",
        "NotHeld True",
        "Invalid True",
        "0 True True",
    ]


def test_forks_beside_busy_threads_all_work(spawn, other):
    other.stock().add({"ticket": 100})
    child = spawn("""
        import multiprocessing
        client = connect()
        @client.locked("k", wait=None)
        def sell():
            left = client.stock().get("ticket").available
            client.stock().set({"ticket": left - 1})
        def churn():
            while True:
                with client.lock(str(threading.get_ident()), wait=None):
                    pass
        for _ in range(4):
            threading.Thread(target=churn, daemon=True).start()
        workers = [multiprocessing.get_context("fork").Process(target=sell) for _ in range(30)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    """)
    finished(child)
    assert other.stock().get("ticket").available == 70


def test_after_a_fork_local_says_why_not_and_a_fallback_works(spawn):
    child = spawn(f"""
        local = tenure.connect("local://")
        down = tenure.connect("tenure://127.0.0.1:{free_port()}", fallback="local", replicas=1)
        import logging; logging.disable()
        with down.semaphore("s", 1):
            if (pid := os.fork()) == 0:
                with down.semaphore("s", 1) as permit:
                    print(permit.is_degraded())
                try:
                    local.try_lock("k")
                except tenure.Unsupported as error:
                    print("before a fork" in str(error))
                os._exit(0)
            os.waitpid(pid, 0)
    """)
    assert finished(child) == "True\nTrue\n"


def test_the_exit_frees_keys_but_only_after_exit_handlers(spawn, other):
    child = spawn("""
        import atexit
        atexit.register(lambda: print(guards[0].is_held()))
        guards, holding = [], threading.Event()
        def hold():
            with connect(ttl=300).lock("k") as guard:
                guards.append(guard)
                holding.set()
                guard.lost()
        threading.Thread(target=hold, daemon=True).start()
        holding.wait()
        kept = connect(ttl=300).lock("kept").acquire()
    """)
    assert finished(child) == "True\n"
    until_use(other, "k", 0, 0)
    assert use(other, "kept") == (0, 0)
