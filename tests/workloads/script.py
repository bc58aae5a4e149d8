"""Allocations of known sizes, from known lines. The first argument names a scenario."""

import asyncio
import ctypes
import importlib
import mmap
import os
import sys
import threading
import time
import types
from collections.abc import Iterator

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
kept: list[object] = []


def step() -> None:
    if "GATE" in os.environ:
        os.write(1, b".")
        os.read(0, 1)


def keep(size: int) -> None:
    """ctypes releases the GIL for the call."""
    libc.malloc(size)  # LINE keep


def one_way() -> None:
    keep(7001)  # LINE one_way


def other_way() -> None:
    keep(7002)  # LINE other_way


def repeats() -> None:
    for _ in range(3000):
        one_way()  # LINE first_call
        other_way()
        one_way()  # LINE second_call


def producer() -> Iterator[int]:
    yield 1
    keep(7003)  # LINE producer
    yield 2


async def handler() -> None:
    await asyncio.sleep(0)
    keep(7004)  # LINE handler


async def serve() -> None:
    await handler()  # LINE serve


def worker() -> None:
    keep(7005)  # LINE worker


def compare(_one: int, _other: int) -> int:
    keep(7006)  # LINE compare
    return 0


def größe_大() -> None:
    keep(7007)  # LINE größe_大


def spin(done: threading.Event) -> None:
    while not done.is_set():
        pass


def kinds() -> None:
    done = threading.Event()
    threading.Thread(target=spin, args=(done,)).start()
    sum(producer())  # LINE consumer
    asyncio.run(serve())
    thread = threading.Thread(target=worker)
    thread.start()
    thread.join()
    callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(compare)
    libc.qsort(ctypes.create_string_buffer(2), 2, 1, callback)  # LINE sorter
    größe_大()
    done.set()


def forks() -> None:
    one_way()
    if os.fork() == 0:
        other_way()
        os._exit(0)
    os.wait()


def made_and_dropped() -> None:
    """Each function is freed before the next is made, mostly at the same address."""
    for number in range(100, 400):
        names = {"keep": keep}
        exec(f"def made_{number}():\n    keep({100_000 + number})\nmade_{number}()", names)
        names.clear()


def moved() -> None:
    """Each function is like the one before, but for the line of its call."""
    for number in range(1, 9):
        names = {"keep": keep}
        exec("def moves():" + "\n" * number + f"    keep({200_000 + number})\nmoves()", names)
        names.clear()


def compiles() -> None:
    """At each of 4 steps, runs and drops 2,000 functions with 12 kB of lines each. Then it leaks from an old one."""
    keep(7010)
    body = "def made():\n    free(malloc(7011))\n    if not free:\n" + "        made(1, 2, 3)\n" * 1000
    template = compile(body, "<generated>", "exec").co_consts[0]
    libc.free.argtypes = [ctypes.c_void_p]
    names = {"malloc": libc.malloc, "free": libc.free}
    for round_number in range(4):
        for number in range(2000):
            code = template.replace(co_name=f"made_{round_number}_{number}")
            types.FunctionType(code, names)()
        step()
    keep(7012)  # LINE after_compiling


def in_subinterpreters() -> None:
    """Runs code in one of two, and then leaks outside them while both are idle."""
    module = importlib.import_module("_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters")
    kept.extend([module.create(), module.create()])
    module.run_string(kept[-2], "def inner():\n    return b'x' * size\nsize = 700_000\nkept = inner()")  # LINE enters
    keep(700_100)  # LINE outside


class Thing:
    def __init__(self) -> None:
        keep(7009)  # LINE constructor


def constructs() -> None:
    for _ in range(100):
        Thing()  # LINE constructs


def large() -> None:
    region = mmap.mmap(-1, 32 << 20, flags=mmap.MAP_PRIVATE)  # LINE maps
    try:
        region.madvise(mmap.MADV_NOHUGEPAGE)
    except OSError:
        pass  # A real-time kernel has no such pages.
    for offset in range(0, len(region), 4096):
        region[offset] = 1  # LINE touches
    keep(24 << 20)  # LINE asks
    kept.append(region)


def small_objects() -> None:
    chain: tuple[object, ...] = ()
    for _ in range(300_000):
        chain = (chain, None)  # LINE small_objects
    kept.append(chain)


def garbage(number: int) -> None:
    """It leaves the free lists full."""
    _ = [({"a": x}, [x * 1.5], x) for x in range(number)]  # LINE garbage


def recycled() -> None:
    """Keeps 20,000 of each kind of object that has a free list, and prints the bytes of each kind."""
    rounds = 20_000
    floats, tuples, lists, dicts, grown = ([None] * rounds for _ in range(5))
    kept.append((floats, tuples, lists, dicts, grown))
    for index in range(rounds):
        garbage(4)
        floats[index] = time.time()  # LINE floats
        tuples[index] = (kept, kept, kept)  # LINE tuples
        lists[index] = []  # LINE lists
        dicts[index] = {"a": None}  # LINE dicts
        # Its buffer begins in the pools, and ends in malloc's heap.
        grown[index] = buffer = bytearray(10)
        buffer += PADDING  # LINE grown
    sizes = [sys.getsizeof(kind[0]) for kind in (floats, tuples, lists, dicts)] + [grown[0].__alloc__()]
    print(*(size * rounds for size in sizes), file=sys.stderr)


PADDING = bytes(600)


def profiled() -> None:
    """Has tracemalloc go in front of the stub, and come out again after a step."""
    import tracemalloc

    tracemalloc.start()
    step()
    garbage(1000)
    tracemalloc.stop()
    garbage(1000)


def deep(depth: int = 400) -> None:
    if depth:
        deep(depth - 1)
    else:
        keep(7008)


def timed() -> None:
    """For the benchmark: a `malloc` and a `free`, under as many different functions as the second argument says."""
    names: dict[str, object] = {"level_0": time_pairs}
    levels = int(sys.argv[2]) - 4
    for level in range(1, levels + 1):
        exec(f"def level_{level}(): level_{level - 1}()", names)
    exec(f"level_{levels}()", names)


def time_pairs() -> None:
    size, start = 1000, time.perf_counter_ns()
    for _ in range(100_000):
        _ = b"x" * size
    print("ns", (time.perf_counter_ns() - start) / 100_000, file=sys.stderr)


step()
globals()[sys.argv[1]]()  # LINE top
step()
os._exit(0)
