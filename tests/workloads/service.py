"""A busy service, for the benchmark.

It reads a number of requests from each line of stdin, serves them, and prints "done". A request
renders a page, compresses it, and reads it back. One in a hundred leaks some small objects.
"""

import gzip
import sys

kept: list[list[str]] = []


def render(request: int) -> bytes:
    rows = [f"<tr><td>{request * 31 + row}</td></tr>" for row in range(200)]
    return "".join(rows).encode()


def remember(request: int) -> None:
    kept.append([f"{request}-{row}".ljust(200) for row in range(60)])


for job in sys.stdin:
    for request in range(int(job)):
        gzip.decompress(gzip.compress(render(request), compresslevel=6))
        if request % 100 == 0:
            remember(request)
    print("done", flush=True)
