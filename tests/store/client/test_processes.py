import os

import pytest

STEP = """
    import torch
    import sparseloom as sl

    torch.set_num_threads(2)
    table = sl.Store().create_table("table", 64, lr=1.0, init="zeros")
    ids, grads = torch.arange(20_000), -torch.ones(20_000, 64)
    table.update(ids, grads)
    table.lookup(ids)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_has_rows_of_its_own(run_python):
    printed = run_python(
        STEP
        + """
    import os, signal

    if os.fork() == 0:
        signal.alarm(60)
        table.update(ids, grads)
        table.update([-1], grads[:1])
        print(len(table), set(table.lookup(ids).numpy()[:, -1].tolist()), flush=True)
        os._exit(0)
    print(os.wait()[1], len(table), table.lookup(ids).unique().tolist())
    """
    )
    assert printed.splitlines() == ["20001 {2.0}", "0 20000 [1.0]"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_waits_for_a_thread_that_is_writing(run_python):
    printed = run_python(
        STEP
        + """
    import os, signal, threading

    is_writing, is_forking = threading.Event(), threading.Event()
    os.register_at_fork(before=is_forking.set)
    other = sl.Store().create_table("other", 1)

    def write():
        # The locks are taken in both orders, so that one of them is not the fork's own.
        with first._handle.backend.lock:
            is_writing.set()
            is_forking.wait()
            with second._handle.backend.lock:
                table.update(ids, grads)

    for first, second in ((table, other), (other, table)):
        is_writing.clear(), is_forking.clear()
        (writer := threading.Thread(target=write)).start()
        is_writing.wait()
        if os.fork() == 0:
            signal.alarm(60)
            print(len(other), set(table.items()[1].numpy()[:, -1].tolist()), flush=True)
            os._exit(0)
        print(os.wait()[1], flush=True)
        writer.join()
    """
    )
    assert printed.splitlines() == ["0 {2.0}", "0", "0 {3.0}", "0"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_waits_for_a_thread_that_is_loading_a_kernel(run_python):
    printed = run_python("""
        import os, signal, threading
        from numba.core.compiler_lock import global_compiler_lock
        from sparseloom import Store, hash_ids

        is_loading, is_forking = threading.Event(), threading.Event()
        os.register_at_fork(before=is_forking.set)

        def load():
            with global_compiler_lock:
                is_loading.set()
                is_forking.wait()
                hash_ids(["abc"])

        threading.Thread(target=load).start()
        is_loading.wait()
        if os.fork() == 0:
            signal.alarm(200)
            print(Store().create_table("t", 1, init="zeros").lookup([1]).item(), flush=True)
            os._exit(0)
        print(os.wait()[1])
    """)
    assert printed.splitlines() == ["0.0", "0"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("error", ["KeyboardInterrupt()", "SystemExit(3)"])
def test_a_signal_during_a_fork_s_wait_arrives_after_the_fork(run_python, error):
    printed = run_python(
        STEP
        + f"""
    import os, signal, sys, threading, time

    is_writing, was_interrupted = threading.Event(), threading.Event()
    main = threading.get_ident()

    def interrupt(*_):
        was_interrupted.set()
        raise {error}

    def write():
        with table._handle.backend.lock:
            is_writing.set()
            while sys._current_frames()[main].f_code.co_name != "_take_all":
                time.sleep(0.01)
            signal.pthread_kill(main, signal.SIGINT)
            was_interrupted.wait()
            table.update(ids, grads)

    signal.signal(signal.SIGINT, interrupt)
    os.register_at_fork(after_in_parent=lambda: time.sleep(0.1))  # another library's hook
    threading.Thread(target=write).start()
    is_writing.wait()
    try:
        if os.fork() == 0:
            signal.alarm(60)
            print(set(table.items()[1].numpy()[:, -1].tolist()), flush=True)
            os._exit(0)
        for _ in range(6000):
            time.sleep(0.01)
    except BaseException as error:
        print(os.wait()[1], repr(error))
    """
    )
    assert printed.splitlines() == ["{2.0}", f"0 {error}"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_runs_a_graph_that_a_thread_was_preparing_at_the_fork(run_python):
    printed = run_python("""
        import os, signal, sys, threading, torch
        import sparseloom as sl

        with sl.Graph() as graph:
            graph.output(graph.input(sl.TensorSpec((2,), torch.float32)))
        is_preparing, has_forked = threading.Event(), threading.Event()

        def pause(frame, event, _):
            if frame.f_code.co_name == "with_constants":
                is_preparing.set()
                has_forked.wait()

        threading.setprofile(pause)
        threading.Thread(target=graph, args=(torch.ones(2),)).start()
        is_preparing.wait()
        if os.fork() == 0:
            signal.alarm(60)
            print(graph(torch.ones(2))[0].tolist(), flush=True)
            os._exit(0)
        has_forked.set()
        print(os.wait()[1])
    """)
    assert printed.splitlines() == ["[1.0, 1.0]", "0"]


def test_a_second_process_compiles_nothing(store, run_python):
    table = store.create_table("table", 2)
    table.update(range(1000), [[1, 1]] * 1000)
    table.lookup([1])
    printed = run_python(
        """
    from numba.core import event

    compilations = event.RecordingListener()
    event.register("numba:compile", compilations)
    """
        + STEP
        + """
    print(len(table), [each.data["dispatcher"] for _, each in compilations.buffer])
    """
    )
    assert printed == "20000 []"
