<?xml version="1.0" encoding="utf-8"?><testsuites name="pytest tests"><testsuite name="pytest" errors="0" failures="14" skipped="0" tests="14" time="25.069" timestamp="2026-12-31T10:15:03.972367+00:00" hostname="example"><properties><property name="rankwise_torch" value="2.13.0" /><property name="rankwise_worker" value="example" /></properties><testcase classname="causes" name="test_assertion[ranks3]" time="5.233"><properties><property name="rankwise_bundle" value="/tmp/example/b/test_assertion_ranks3-czille6z.tar.zst" /></properties><failure message="rank 1 failed: AssertionError: 'old 1' at 0x7feb193334e0">rank 1 failed: AssertionError: 'old 1' at 0x7feb193334e0

    Traceback (most recent call last):
      File "/tmp/example/causes.py", line 27, in test_assertion
        check(f"old {world.rank}" if world.rank == 1 else "new")
      File "/tmp/example/causes.py", line 22, in check
        assert value == "new", f"{value!r} at 0x{id(value):x}"
    AssertionError: 'old 1' at 0x7feb193334e0
    assert 'old 1' == 'new'
  
      - new
      + old 1

Rerun: python -m pytest 'causes.py::test_assertion[ranks3]'</failure></testcase><testcase classname="causes" name="test_in_a_thread[ranks3]" time="0.299"><properties><property name="rankwise_bundle" value="/tmp/example/b/test_in_a_thread_ranks3-7vr3355n.tar.zst" /></properties><failure message="rank 0 (and ranks 1, 2) failed in thread 'loader: 1': KeyError: 'weight'">rank 0 (and ranks 1, 2) failed in thread 'loader: 1': KeyError: 'weight'

    Traceback (most recent call last):
      File "/env/unpacked/lib/python3.12/threading.py", line 1075, in _bootstrap_inner
        self.run()
      File "/env/lib/python3.12/site-packages/pytest_check/check_log.py", line 188, in run_in_context
        ctx.run(body)
      File "/env/lib/python3.12/site-packages/pytest_check/check_log.py", line 185, in body
        original_run()
      File "/env/unpacked/lib/python3.12/threading.py", line 1012, in run
        self._target(*self._args, **self._kwargs)
      File "/tmp/example/causes.py", line 32, in &lt;lambda&gt;
        thread = threading.Thread(target=lambda: {}["weight"], name="loader: 1")
                                                 ~~^^^^^^^^^^
    KeyError: 'weight'

Rerun: python -m pytest 'causes.py::test_in_a_thread[ranks3]'</failure></testcase><testcase classname="causes" name="test_exit[ranks3]" time="0.346"><properties><property name="rankwise_bundle" value="/tmp/example/b/test_exit_ranks3-cwbulop2.tar.zst" /></properties><failure message="rank 2 exited with code 3 in mid-test">rank 2 exited with code 3 in mid-test

    Traceback (most recent call last):
      File "/tmp/example/causes.py", line 40, in test_exit
        sys.exit(3)
    SystemExit: 3
    Its last communication: init_process_group

Rerun: python -m pytest 'causes.py::test_exit[ranks3]'</failure></testcase><testcase classname="causes" name="test_abrupt_exit[ranks3]" time="0.373"><properties><property name="rankwise_bundle" value="/tmp/example/b/test_abrupt_exit_ranks3-g439t0ie.tar.zst" /></properties><failure message="rank 2 exited with code 4 in mid-test">rank 2 exited with code 4 in mid-test

    Its last communication: init_process_group

Rerun: python -m pytest 'causes.py::test_abrupt_exit[ranks3]'</failure></testcase><testcase classname="causes" name="test_segfault[ranks3]" time="0.310"><properties><property name="rankwise_bundle" value="/tmp/example/b/test_segfault_ranks3-0124jpl1.tar.zst" /></properties><failure message="rank 1 was killed by SIGSEGV in mid-test">rank 1 was killed by SIGSEGV in mid-test

    Python stack (most recent call first):
      File "/env/unpacked/lib/python3.12/ctypes/__init__.py", line 525 in string_at
      File "/tmp/example/causes.py", line 52 in test_segfault
    Its last communication: init_process_group

Rerun: python -m pytest 'causes.py::test_segfault[ranks3]'</failure></testcase><testcase classname="causes" name="test_finished_peer[ranks3]" time="1.154"><properties><property name="rankwise_bundle" value="/tmp/example/b/test_finished_peer_ranks3-ju7v97fu.tar.zst" /></properties><failure message="deadlock: rank 0 has finished, but ranks 1, 2 still wait for it in barrier #1">deadlock: rank 0 has finished, but ranks 1, 2 still wait for it in barrier #1

    rank  waits in        group    for     at
    0     (has finished)
    1     barrier #1      0 [0-2]  rank 0  causes.py:58
    2     barrier #1      0 [0-2]  rank 0  causes.py:58

Rerun: python -m pytest 'causes.py::test_finished_peer[ranks3]'</failure></testcase><testcase classname="causes" name="test_crossed_messages[ranks3]" time="0.959"><properties><property name="rankwise_bundle" value="/tmp/example/b/test_crossed_messages_ranks3-xbixstpf.tar.zst" /></properties><failure message="deadlock: rank 0 waits in recv from rank 1 (tag 7), while rank 1 waits in recv from rank 2 (tag 7)">deadlock: rank 0 waits in recv from rank 1 (tag 7), while rank 1 waits in recv from rank 2 (tag 7)

    rank  waits in                  group    tensors     for     at
    0     recv from rank 1 (tag 7)  0 [0-2]  float32[1]  rank 1  causes.py:63
    1     recv from rank 2 (tag 7)  0 [0-2]  float32[1]  rank 2  causes.py:63
    2     recv from rank 0 (tag 7)  0 [0-2]  float32[1]  rank 0  causes.py:63

Rerun: python -m pytest 'causes.py::test_crossed_messages[ranks3]'</failure></testcase><testcase classname="causes" name="test_deadlock_on_the_way_out[ranks3]" time="1.997"><properties><property name="rankwise_bundle" value="/tmp/example/b/test_deadlock_on_the_way_out_ranks3-gd2p17eb.tar.zst" /></properties><failure message="deadlock: rank 1 waits in barrier #1 on its way out with ValueError: the real bug, while rank 0 waits in recv from rank 1">deadlock: rank 1 waits in barrier #1 on its way out with ValueError: the real bug, while rank 0 waits in recv from rank 1

    rank  waits in          group    tensors     for         at
    0     recv from rank 1  0 [0-2]  float32[1]  rank 1      causes.py:71
    1     barrier #1        0 [0-2]              ranks 0, 2  causes.py:73
    2     recv from rank 1  0 [0-2]  float32[1]  rank 1      causes.py:71

Rerun: python -m pytest 'causes.py::test_deadlock_on_the_way_out[ranks3]'</failure></testcase><testcase classname="causes" name="test_other_collective[ranks3]" time="1.283"><properties><property name="rankwise_bundle" value="/tmp/example/b/test_other_collective_ranks3-8_xeoe09.tar.zst" /></properties><failure message="deadlock: rank 2 waits in barrier #1 at causes.py:79, but ranks 0, 1 call all_reduce at causes.py:81 [collective]">deadlock: rank 2 waits in barrier #1 at causes.py:79, but ranks 0, 1 call all_reduce at causes.py:81 [collective]

    rank  call           group    with        op   at
    0     all_reduce #1  0 [0-2]  float32[1]  SUM  causes.py:81
    1     all_reduce #1  0 [0-2]  float32[1]  SUM  causes.py:81
    2     barrier #1     0 [0-2]                   causes.py:79

    In the end rank 2 waits in barrier #1, while rank 0 waits in all_reduce #1.

    Have every member call the same collectives, in the same order. If it is meant, use @rankwise.allow("collective").

Rerun: python -m pytest 'causes.py::test_other_collective[ranks3]'</failure></testcase><testcase classname="causes" name="test_other_reduction[ranks3]" time="0.385"><properties><property name="rankwise_bundle" value="/tmp/example/b/test_other_reduction_ranks3-vbsok__b.tar.zst" /></properties><failure message="mismatched collectives: rank 1 calls all_reduce #1 at causes.py:86 with MAX, but ranks 0, 2 call it with SUM [reduce-op]">mismatched collectives: rank 1 calls all_reduce #1 at causes.py:86 with MAX, but ranks 0, 2 call it with SUM [reduce-op]

    rank  call           group    with        op   at
    0     all_reduce #1  0 [0-2]  float32[1]  SUM  causes.py:86
    1     all_reduce #1  0 [0-2]  float32[1]  MAX  causes.py:86
    2     all_reduce #1  0 [0-2]  float32[1]  SUM  causes.py:86

    Pass the same op on every rank. If it is meant, use @rankwise.allow("reduce-op").

Rerun: python -m pytest 'causes.py::test_other_reduction[ranks3]'</failure></testcase><testcase classname="causes" name="test_hazard[ranks3]" time="0.475"><properties><property name="rankwise_bundle" value="/tmp/example/b/test_hazard_ranks3-52ekhx_t.tar.zst" /></properties><failure message="hazard: rank 0 calls all_reduce #1 at causes.py:91 with shape [3, 2], but ranks 1, 2 call it with shape [2, 3] [shape]">hazard: rank 0 calls all_reduce #1 at causes.py:91 with shape [3, 2], but ranks 1, 2 call it with shape [2, 3] [shape]

    rank  call           group    with           op   at
    0     all_reduce #1  0 [0-2]  float32[3, 2]  SUM  causes.py:91
    1     all_reduce #1  0 [0-2]  float32[2, 3]  SUM  causes.py:91
    2     all_reduce #1  0 [0-2]  float32[2, 3]  SUM  causes.py:91

    Pass the same shape and memory format on every rank, or flatten the tensors. If it is meant, use @rankwise.allow("shape").

Rerun: python -m pytest 'causes.py::test_hazard[ranks3]'</failure></testcase><testcase classname="causes" name="test_hang[ranks3]" time="6.869"><properties><property name="rankwise_bundle" value="/tmp/example/b/test_hang_ranks3-5w4v1ych.tar.zst" /></properties><failure message="rank 2 timed out after 1 s in phase test">rank 2 timed out after 1 s in phase test

    rank  waits in    group    for     at
    0     barrier #1  0 [0-2]  rank 2  causes.py:99
    1     barrier #1  0 [0-2]  rank 2  causes.py:99
    2     (running)

    rank 2, phase test, last began init_process_group:
    Thread 10637 (idle): "MainThread"
        clock_nanosleep (libc.so.6)
        time_sleep (python3.12)
        test_hang (causes.py:98)
        0x7feb3aff724a (libc.so.6)

    rank 0, phase test, last began barrier #1:
    Thread 10647 (idle): "MainThread"
        0x7fde80601f16 (libc.so.6)
        pthread_cond_wait (libc.so.6)
        c10d::Work::wait (libtorch_cpu.so)
        pybind11::cpp_function::initialize&lt;pybind11::cpp_function::cpp_function&lt;bool, c10d::Work, std::chrono::dur ... ion_call&amp;)#1}::_FUN (libtorch_python.so)
        pybind11::cpp_function::dispatcher (libtorch_python.so)
        barrier (torch/distributed/distributed_c10d.py:5356)
        _exception_logger.&lt;locals&gt;.wrapper (torch/distributed/c10d_logger.py:83)
        test_hang (causes.py:99)
        0x7fde805a324a (libc.so.6)

    rank 1, phase test, last began barrier #1:
    Thread 10630 (idle): "MainThread"
        0x7feb3b055f16 (libc.so.6)
        pthread_cond_wait (libc.so.6)
        c10d::Work::wait (libtorch_cpu.so)
        pybind11::cpp_function::initialize&lt;pybind11::cpp_function::cpp_function&lt;bool, c10d::Work, std::chrono::dur ... ion_call&amp;)#1}::_FUN (libtorch_python.so)
        pybind11::cpp_function::dispatcher (libtorch_python.so)
        barrier (torch/distributed/distributed_c10d.py:5356)
        _exception_logger.&lt;locals&gt;.wrapper (torch/distributed/c10d_logger.py:83)
        test_hang (causes.py:99)
        0x7feb3aff724a (libc.so.6)

Rerun: python -m pytest 'causes.py::test_hang[ranks3]'</failure></testcase><testcase classname="causes" name="test_unexpected_pass[ranks3]" time="0.408"><properties><property name="rankwise_bundle" value="/tmp/example/b/test_unexpected_pass_ranks3-_848r82d.tar.zst" /></properties><failure message="the test passed, but is marked as an expected failure: a known bug">the test passed, but is marked as an expected failure: a known bug

Rerun: python -m pytest 'causes.py::test_unexpected_pass[ranks3]'</failure></testcase><testcase classname="causes" name="test_without_ranks" time="0.001"><properties><property name="rankwise_bundle" value="/tmp/example/b/test_without_ranks-n0k82jxw.tar.zst" /></properties><failure message="AssertionError: 'old' at 0x5609daefab20&#10;assert 'old' == 'new'&#10;  &#10;  - new&#10;  + old">def test_without_ranks():
&gt;       check("old")

causes.py:109: 
_ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ 

value = 'old'

    def check(value):
&gt;       assert value == "new", f"{value!r} at 0x{id(value):x}"
E       AssertionError: 'old' at 0x5609daefab20
E       assert 'old' == 'new'
E         
E         - new
E         + old

causes.py:22: AssertionError</failure></testcase></testsuite></testsuites>