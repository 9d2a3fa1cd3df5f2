"""Run on two ranks: prints how many frames rank 0's relay passes on in a second of its CPU time, over real MPI."""

import os
import socket
import time

from mpirun_kit.farm.wire import frames
from mpirun_kit.farm.wire.loop import Loop
from mpirun_kit.farm.wire.messages import SHELL, Options

FRAMES, IN_FLIGHT = 100_000, 500
FRAME = frames.encode([("run", 1, SHELL, "./post.sh 2026122500 member001 f00001", tuple(Options()), 1)])


def coordinate(sock):
    loop, heard = Loop(), []

    def answer(rank, _):
        if rank == 1:
            heard.append(rank)
            channel.queue(1, FRAME)

    channel = frames.Channel(loop, sock, answer, print)
    for _ in range(IN_FLIGHT):
        channel.queue(1, FRAME)
    while len(heard) < FRAMES:
        channel.flush()
        loop.step(1)


def main():
    ours, theirs = socket.socketpair()
    if os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "0" and not os.fork():
        coordinate(theirs)
        os._exit(0)
    theirs.close()
    from mpi4py import MPI

    from mpirun_kit.farm.agent.mpi_link import Peers, Tag
    from mpirun_kit.farm.agent.serve import Relay

    if MPI.COMM_WORLD.rank == 0:
        began = time.thread_time()
        Relay(ours, MPI.COMM_WORLD).serve(["a", "b"])
        print(2 * FRAMES / (time.thread_time() - began))
        return
    ended = []
    peers = Peers(MPI.COMM_WORLD, lambda _, tag, frame: peers.send(0, [frame]) if tag == Tag.WHOLE else ended.append(1))
    while not ended:
        if not peers.poll(receive=True):
            time.sleep(0.0001)


if __name__ == "__main__":
    main()
