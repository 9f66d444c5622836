"""The writes of `fabric-bench pages`, on NIXL with UCX: nixl_pages.py UCX_TRANSPORTS PAGE_SIZE.

It prints the GB/s of the median write. Descriptors are prepared beforehand, so Python's share is small.
"""

import multiprocessing
import os
import signal
import statistics
import sys
import time
from multiprocessing.connection import Connection

import numpy as np
from numpy.typing import NDArray

PAGES = 4096
POOL = 2 * PAGES
UNTIMED, TIMED = 2, 20


def scattered(seed: int) -> NDArray[np.int32]:
    return np.random.default_rng(seed).permutation(POOL)[:PAGES].astype(np.int32)


def side(is_target: bool, page_size: int, peer: Connection) -> None:
    signal.alarm(120)
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[is_target]])
    # Importing starts threads, which inherit the affinity.
    from nixl_cu12._api import nixl_agent, nixl_agent_config

    agent = nixl_agent(f"side-{is_target}", nixl_agent_config(enable_prog_thread=is_target, backends=["UCX"]))
    sources, targets = scattered(0), scattered(1)
    contents = (np.arange(PAGES) % 251 + 1).astype(np.uint8)[:, None]
    pool = np.full((POOL, page_size), 0, dtype=np.uint8)
    if not is_target:
        pool[sources] = contents
    agent.register_memory([(pool.ctypes.data, pool.nbytes, 0, "")], "DRAM")
    peer.send((agent.get_agent_metadata(), pool.ctypes.data))
    metadata, remote_start = peer.recv()
    remote_name = agent.add_remote_agent(metadata)
    if is_target:
        peer.recv()
        peer.send(bool((pool[targets] == contents).all()))
        return

    lists = []
    for name, start in ("NIXL_INIT_AGENT", pool.ctypes.data), (remote_name, remote_start):
        pages = [(start + page * page_size, page_size, 0) for page in range(POOL)]
        lists.append(agent.prep_xfer_dlist(name, pages, "DRAM"))
    seconds: list[float] = []
    for _ in range(UNTIMED + TIMED):
        began = time.perf_counter()
        request = agent.make_prepped_xfer("WRITE", lists[0], sources, lists[1], targets)
        state = agent.transfer(request)
        while state == "PROC":
            state = agent.check_xfer_state(request)
        seconds.append(time.perf_counter() - began)
        request.release()
        if state != "DONE":
            sys.exit(f"a write ended as {state}")
    peer.send(None)
    if not peer.recv():
        sys.exit("the target's pages are wrong")
    rate = PAGES * page_size / statistics.median(seconds[UNTIMED:]) / 1e9
    print(f"{PAGES} scattered pages of {page_size} B on NIXL over {os.environ['UCX_TLS']}: {rate:.2f} GB/s")


def main() -> None:
    transports, page_size = sys.argv[1], int(sys.argv[2])
    # The wheel has a plug-in for S3, which must not look for a cloud.
    os.environ.update(UCX_TLS=transports, UCX_NET_DEVICES="lo", AWS_EC2_METADATA_DISABLED="true", NIXL_LOG_LEVEL="ERROR")
    ends = multiprocessing.Pipe()
    sides = [multiprocessing.Process(target=side, args=(role, page_size, ends[role])) for role in (False, True)]
    for process in sides:
        process.start()
    for process in sides:
        process.join()
    sys.exit(any(process.exitcode for process in sides))


if __name__ == "__main__":
    main()
