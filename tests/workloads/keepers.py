"""Keeps objects in known places. The first argument names a scenario.

What is to be compared with the tool's answer goes to stderr, as JSON.
"""

import array
import asyncio
import collections
import ctypes
import functools
import gc
import json
import os
import sys
import threading
import time
import tracemalloc
import types

SECRET = "hunter" + str(2)
SESSIONS = {}
LINKED = None
QUEUE = collections.deque()
UNIQUE = set()
GENERATORS = []
ERRORS = []
BUFFERS = []
PAGES = []
SETTINGS = types.SimpleNamespace()
survivors = []


def step():
    os.write(1, b".")
    os.read(0, 1)


class Session:
    def __init__(self, user):
        self.user = user
        self.seen = time.time()
        self.tags = [user.upper()]


class Event:
    history = []
    __slots__ = ("payload", "next")

    def __init__(self, payload, next=None):
        self.payload = payload
        self.next = next


class Markup(str):
    pass


def mebibytes(count):
    """That much in blocks of 256 bytes, which are pymalloc's, and a list to hold them."""
    return [bytes(256 - sys.getsizeof(b"")) for _ in range(count << 12)]


def make_counter():
    seen = mebibytes(3)
    return lambda: len(seen)


@functools.lru_cache(maxsize=None)
def lookup(_key):
    return bytes(4000)


def producer():
    backlog = mebibytes(2)
    yield backlog.__len__()


def fail():
    evidence = mebibytes(2)
    raise ValueError(len(evidence))


async def handler():
    body = mebibytes(1)
    await asyncio.Event().wait()
    return body


def worker(ready):
    batch = mebibytes(4)
    ready.set()
    threading.Event().wait()
    return batch


def remember(count):
    for index in range(count):
        SESSIONS[f"{SECRET}-{index:032}"] = Session(f"{SECRET}{index}")


def sessions():
    # A child does the tracing, so that its tables leave nothing in this heap.
    if os.fork() != 0:
        os.wait()
        return remember(30_000)
    tracemalloc.start()
    remember(30_000)
    sizes = [trace.size for trace in tracemalloc.take_snapshot().traces]
    count = sum(type(it) is Session for it in gc.get_objects())
    # pymalloc's blocks are multiples of 16 bytes.
    rounded = sum(-size % 16 + size for size in sizes)
    print(json.dumps({"bytes": rounded, "count": count}), file=sys.stderr, flush=True)
    os._exit(0)


def everywhere():
    global LINKED, counter, loop
    Event.history.extend(Event(it) for it in mebibytes(5))
    for payload in mebibytes(2):
        LINKED = Event(payload, LINKED)
    QUEUE.extend(mebibytes(2))
    UNIQUE.update(index.to_bytes(256 - sys.getsizeof(b""), "big") for index in range(2 << 12))
    counter = make_counter()
    for key in range(1000):
        lookup(key)
    GENERATORS.append(producer())
    next(GENERATORS[0])
    try:
        fail()
    except ValueError as error:
        ERRORS.append(error)
    BUFFERS.append(array.array("d", range(1 << 18)))
    BUFFERS.append(bytearray(b"x") * (2 << 20))
    PAGES.extend(Markup("x" * 8192) for _ in range(256))
    SETTINGS.routes = mebibytes(1)
    setattr(SETTINGS, SECRET, mebibytes(1))
    globals()[SECRET] = mebibytes(1)

    loop = asyncio.new_event_loop()
    survivors.extend(loop.create_task(handler()) for _ in range(3))
    loop.run_until_complete(asyncio.sleep(0))
    ready = threading.Event()
    threading.Thread(target=worker, args=(ready,), daemon=True).start()
    ready.wait()
    # This is what an extension does if it forgets a reference.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(mebibytes(6)))


def fragmented():
    survivors.extend(mebibytes(40)[::100])


def many():
    """The second argument is the number of objects. A thread measures its longest pause."""
    # A session has a key, two strings, a number and a list.
    remember(int(sys.argv[2]) // 6)
    gc.disable()
    longest = 0.0

    def beat():
        nonlocal longest
        while True:
            before = time.monotonic()
            time.sleep(0.001)
            longest = max(longest, time.monotonic() - before)

    threading.Thread(target=beat, daemon=True).start()
    step()
    print(json.dumps({"longest_pause_s": longest}), file=sys.stderr)


step()
globals()[sys.argv[1]]()
step()
os._exit(0)
