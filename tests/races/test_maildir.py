"""FileQueue among real processes, those of the npm package file-queue included."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from walq.maildir import FileQueue

from ..maildir.test_maildir import drained
from ..support.harness import alive

PYTHON = """\
import json, os, sys
from walq.maildir import FileQueue
queue = FileQueue(sys.argv[1])
def say(value):
    print(json.dumps(value), flush=True)
"""
NODE = """\
const say = value => require("fs").writeSync(1, JSON.stringify(value) + "\\n");
const call = (method, ...rest) => new Promise((done, fail) =>
    queue[method](...rest, (error, ...results) => error ? fail(error) : done(results)));
const queue = new (require("file-queue").Queue)(process.argv[1], async () => { %s; process.exit(0); });
"""
CONSUME = """
while (message := queue.pop(60)) != "stop":
    say(message)
"""


@pytest.fixture
def queue(tmp_path):
    with FileQueue(tmp_path) as queue:
        yield queue


@pytest.fixture
def start(queue):
    started = []

    def start(*command, **popen):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen([*command, queue.path], text=True, **pipes, **popen))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def python(start):
    return lambda code: start(sys.executable, "-c", PYTHON + textwrap.dedent(code))


@pytest.fixture(scope="session")
def npm_folder(tmp_path_factory):
    if not (shutil.which("node") and shutil.which("npm")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Node is not installed (Debian: apt install nodejs npm)")
    folder = tmp_path_factory.mktemp("npm")
    command = ["npm", "install", "--prefix", folder, "--ignore-scripts", "--no-audit", "file-queue@0.3.0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def node(start, npm_folder):
    return lambda code: start("node", "-e", NODE % code, cwd=npm_folder)


def heard(process):
    return json.loads(process.stdout.readline())


def said(process):
    values = [json.loads(line) for line in process.stdout]
    assert process.wait() == 0
    return values


def finish(queue, producers, consumers):
    for producer in producers:
        assert producer.wait() == 0
    for _ in consumers:
        queue.push("stop")
    return [said(consumer) for consumer in consumers]


def test_racing_processes_get_each_message_once_and_in_its_producers_order(queue, python):
    consumers = [python(CONSUME) for _ in range(3)]
    producers = [python(f"for n in range(300): queue.push([{who}, n])") for who in range(3)]
    shares = finish(queue, producers, consumers)
    assert sorted(message for share in shares for message in share) == [[w, n] for w in range(3) for n in range(300)]
    for share in shares:
        assert sorted(share, key=lambda message: message[0]) == sorted(share)


def test_a_listing_during_fast_deliveries_keeps_the_order(queue, python):
    producer = python("""
        for n in range(6000):
            with open(draft := f"{queue.path}/tmp/draft", "w") as file:
                file.write(str(n))
            os.rename(draft, f"{queue.path}/new/1.{n}.1.1.h")
            if n == 3000:
                say("under way")
    """)
    heard(producer)
    assert [queue.pop(30) for _ in range(6000)] == list(range(6000))


def test_threads_share_one_queue(queue):
    def work(who):
        for n in range(100):
            queue.push([who, n])
            queue.take(30).rollback()
            yield queue.pop(30)

    with ThreadPoolExecutor(4) as pool:
        shares = list(pool.map(list, map(work, range(4))))
    assert sorted(message for share in shares for message in share) == [[w, n] for w in range(4) for n in range(100)]


def test_messages_come_back_from_a_dead_consumer_but_not_from_a_stopped_one(queue, python, tmp_path):
    for n in range(3):
        queue.push(n)
    consumer = python("with queue.tpop() as a, queue.tpop() as b: say([a, b]); input()")
    assert heard(consumer) == [0, 1]
    consumer.send_signal(signal.SIGSTOP)
    assert queue.recover(foreign_after=0) == 0
    assert drained(queue) == [2]
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(queue.pop, 30)
        consumer.kill()
        assert [waiting.result(), *drained(queue)] == [0, 1]
    assert len(os.listdir(tmp_path / "holders")) == 1


def test_a_forked_child_neither_commits_nor_keeps_its_parents_message(queue, python):
    queue.push("parent's")
    queue.push("child's")
    parent = python("""
        with queue.tpop():
            if not os.fork():
                sys.exit()
            os.wait()
            if not os.fork():
                with queue.tpop() as message:
                    say([message, os.getpid()])
                    sys.stdin.read()
                os._exit(0)
            os.wait()
    """)
    message, child = heard(parent)
    assert (message, drained(queue)) == ("child's", [])
    parent.kill()
    parent.wait()
    assert drained(queue) == ["parent's"]
    assert alive(child)


def test_consumers_that_come_and_go_never_take_each_other_for_dead(queue, python, tmp_path):
    for n in range(1500):
        (tmp_path / f"new/1.{n}.1.1.h").write_text(str(n))
    sweeper = python("say(0)\nwhile True: queue.recover()")
    heard(sweeper)
    taken = []
    for _ in range(60):
        with FileQueue(tmp_path) as brief, brief.tpop(30) as n:
            taken.append(n)
    assert taken + drained(queue) == list(range(1500))


def test_messages_pass_to_node_and_back_in_order(queue, node):
    messages = [{"text": "zoë \U0001f600\n"}, None, 1.5, *range(120)]
    for message in messages:
        queue.push(message)
    echo = node(f"""
        const all = [];
        while (all.length < {len(messages)}) all.push((await call("pop"))[0]);
        say(all);
        for (const message of all) await call("push", message);
    """)
    assert said(echo) == [messages]
    assert drained(queue) == messages


def test_what_node_holds_comes_back_only_on_request(queue, node, python):
    queue.push("once ours")
    queue.push("fresh")
    assert said(python("queue.take(); os._exit(0)")) == []
    assert len(queue) == 2
    holder = node('say([(await call("tpop"))[0], (await call("tpop"))[0]]); await new Promise(() => {})')
    assert heard(holder) == ["once ours", "fresh"]
    assert (queue.recover(), queue.recover(foreign_after="1h"), queue.clear(), drained(queue)) == (0, 0, 0, [])
    holder.kill()
    holder.wait()
    assert queue.recover(foreign_after=0) == 2
    assert drained(queue) == ["once ours", "fresh"]


def test_rollback_length_and_clear_work_across_the_two(queue, node):
    for n in range(3):
        queue.push(n)
    queue.take().rollback()
    rolled_back = node("""
        const [message, , rollback] = await call("tpop");
        await new Promise(done => rollback(done));
        say([message, ...await call("length")]);
    """)
    assert said(rolled_back) == [[0, 3]]
    with FileQueue(queue.path).tpop(0) as message:
        assert said(node('await call("clear")')) == []
    assert (message, len(queue)) == (0, 0)


def test_node_and_python_race_on_one_folder(queue, node, python):
    # file-queue's pop can miss a delivery and wait for the next, so something keeps touching new/.
    loop = """
        const fs = require("fs"), now = () => fs.utimesSync(process.argv[1] + "/new", new Date(), new Date());
        setInterval(now, 50);
        for (let m; (m = (await call("pop"))[0]) !== "stop"; ) say(m)
    """
    consumers = [node(loop), node(loop), python(CONSUME), python(CONSUME)]
    producers = [node('for (let n = 0; n < 300; n++) await call("push", n)')]
    producers.append(python("for n in range(300, 600): queue.push(n)"))
    assert sorted(n for share in finish(queue, producers, consumers) for n in share) == list(range(600))
