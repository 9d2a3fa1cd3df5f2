"""What a watch costs, and how fast an actor's mail goes."""

from measure import Row, python, race, rates, timed

MESSAGES = 300_000

WATCH = """
    import time
    from mpirun_kit import Watch, exe, runbg
    watch = Watch(5)
    with runbg(exe("sh")["-c", "for _ in $(seq 127); do sleep 15 & done; wait"], watch=watch):
        time.sleep(3)
        before = time.process_time()
        time.sleep(11)
        print((time.process_time() - before) / 11 * 100)
    assert watch.snapshot().verdict == "hung"
"""

ACTOR = f"""
    import time
    from mpirun_kit.farm import Actor, Farm
    class Counter(Actor):
        count = 0
        def handle(self, message):
            self.count += 1
            return self.count
    with Farm("state", slots=2) as farm:
        counter = farm.spawn(Counter)
        counter.ask(None).result()
        began = time.perf_counter()
        for number in range({MESSAGES}):
            counter.send(("row", number))
        assert counter.ask(None).result() == {MESSAGES} + 2
        print(time.perf_counter() - began)
"""

QUEUE = f"""
    import multiprocessing, time
    context = multiprocessing.get_context("fork")
    queue = context.Queue()
    reader = context.Process(target=lambda: sum(1 for _ in iter(queue.get, None)))
    reader.start()
    began = time.perf_counter()
    for number in range({MESSAGES}):
        queue.put(("row", number))
    queue.put(None)
    reader.join()
    print(time.perf_counter() - began)
"""


def watching():
    yield Row("Watching 128 processes", "`Watch(5)`", "", float(timed(python(WATCH)).output), "% of a core", most=1)


def mail():
    ours, peer = race(python(ACTOR), python(QUEUE), printed=True)
    yield rates("One-way messages to an actor", MESSAGES, ours, "`multiprocessing.Queue`", peer, 1)


BENCHMARKS = watching, mail
