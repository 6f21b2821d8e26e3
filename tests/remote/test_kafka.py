"""Kafka carries tasks and results, and the database stays the truth."""

import asyncio
import random
from collections import Counter
from contextlib import asynccontextmanager, closing

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition

from perdure import Client, Worker, activity, workflow
from perdure.server import gateway
from perdure.store.remote import carrier, kafka
from tests.remote.hosting import Server, kafka_brokers
from tests.remote.traffic import Traffic
from tests.support.api import local_server
from tests.support.servers import free_port
from tests.support.waiting import eventually


@pytest.fixture
def server(sqlite_url, tmp_path):
    with Server(sqlite_url, tmp_path, "kafka") as server:
        yield server


@pytest.fixture
def traffic(monkeypatch):
    return Traffic(monkeypatch)


@pytest.fixture
def ran():
    return Counter()


@pytest.fixture
def chain(ran):
    @activity
    async def extend(text: str, number: int) -> str:
        ran[text[:20], number] += 1
        return f"{text}{number}"

    @workflow
    async def chain(text: str) -> str:
        for number in range(3):
            text = await extend(text, number)
            await asyncio.sleep(0.001)
        return text

    return chain


@asynccontextmanager
async def own_server(database_url, brokers):
    """A client, with a server and a remote worker in this process."""
    async with (
        local_server(database_url, kafka=brokers) as url,
        Client(database_url) as client,
        Worker(server_url=url, api_key=await client.create_key("w", "worker")),
    ):
        yield client


class Topic:
    """As the brokers have it, seen by a consumer that joins no group."""

    def __init__(self, name, group="onlooker"):
        self._consumer = Consumer({"bootstrap.servers": kafka_brokers(), "group.id": group})
        numbers = self._consumer.list_topics(name, timeout=30).topics[name].partitions
        self._partitions = [TopicPartition(name, number, 0) for number in numbers]
        self.close = self._consumer.close

    def size(self):
        return sum(self._consumer.get_watermark_offsets(p, 30)[1] for p in self._partitions)

    def committed(self):
        return sum(max(p.offset, 0) for p in self._consumer.committed(self._partitions, 30))

    def messages(self):
        self._consumer.assign(self._partitions)
        return self._consumer.consume(self.size(), 30)


async def test_tasks_and_results_go_through_the_brokers_and_cannot_be_read_there(
    server, admin, traffic, chain, monkeypatch
):
    monkeypatch.setattr(carrier, "_REPLY_SECONDS", 30)
    async with Worker(**server.access("worker"), group_id="tills"):
        assert await admin.run_workflow(chain, {"text": "card number"}) == "card number012"
    assert traffic.by_http["claim"] == traffic.by_http["commit"] == 0
    assert traffic.by_kafka["claim"] >= 1 and traffic.by_kafka["commit"] >= 4
    for name in "results", "tasks.tills":
        with closing(Topic(f"{server.prefix}.{name}")) as topic:
            values = [message.value() for message in topic.messages()]
        assert len(values) >= traffic.by_kafka.total()
        assert not any(b"card number" in value for value in values)


async def test_lost_repeated_and_late_messages_change_no_result(
    server, admin, traffic, chain, ran, monkeypatch
):
    dice, faults, late = random.Random(7), Counter(), []
    send, deliver = kafka.Wire.send, carrier.Carrier._deliver

    def badly_sent(wire, *message):
        fault = ["lost", "repeated", "late", "echoed", "none"][faults.total() % 5]
        faults[fault] += 1
        for _ in range({"lost": 0, "late": 0, "repeated": 3}.get(fault, 1)):
            send(wire, *message)
        if fault in ("late", "echoed"):
            late.append(message)
        if late and dice.random() < 0.3:
            send(wire, *late.pop(dice.randrange(len(late))))
        return True

    def badly_delivered(self, reply):
        for _ in range(dice.choice([0, 1, 1, 2])):
            deliver(self, reply)

    monkeypatch.setattr(kafka.Wire, "send", badly_sent)
    monkeypatch.setattr(carrier.Carrier, "_deliver", badly_delivered)
    monkeypatch.setattr(carrier, "_REPLY_SECONDS", 0.05)
    monkeypatch.setattr(carrier, "_REST_SECONDS", 0)
    monkeypatch.setattr("perdure.worker.poller._AUDIT_SECONDS", 0.05)
    async with Worker(**server.access("worker"), max_concurrent_workflows=4):
        ids = [await admin.start_workflow(chain, {"text": f"{n}-"}) for n in range(24)]
        results = [await admin.get_workflow_result(run_id) for run_id in ids]
    assert results == [f"{n}-012" for n in range(24)]
    assert len(ran) == ran.total() == 3 * 24
    assert min(faults.values()) > 2


async def test_what_is_too_large_for_a_message_goes_by_http(server, admin, traffic, chain):
    text = "x" * 2 * kafka.MAX_MESSAGE_BYTES
    async with Worker(**server.access("worker")):
        assert await admin.run_workflow(chain, {"text": text}) == f"{text}012"
    assert traffic.by_http["commit"]


async def test_rubbish_in_the_topics_is_passed_over(server, admin, traffic, chain, monkeypatch):
    monkeypatch.setattr(carrier, "_REPLY_SECONDS", 30)
    async with Worker(**server.access("worker")) as worker:
        producer, tag = Producer({"bootstrap.servers": server.brokers}), worker.worker_id[-16:]
        for name in "results", "tasks.default":
            for value, key in (None, None), (b"", tag), (b"\xff" * 50, tag), (b"{}", b"\xff"):
                for partition in range(4):
                    producer.produce(f"{server.prefix}.{name}", value, key, partition=partition)
        assert producer.flush(30) == 0
        assert await admin.run_workflow(chain, {"text": ""}) == "012"
    assert traffic.by_http["commit"] == 0


async def test_runs_go_on_while_the_brokers_are_down(sqlite_url, chain, monkeypatch, caplog):
    monkeypatch.setattr("perdure.server.bridge._ADMIN_SECONDS", 0.05)
    async with own_server(sqlite_url, f"127.0.0.1:{free_port()}") as client:
        assert await client.run_workflow(chain, {"text": ""}) == "012"
    assert "HTTP has to do" in caplog.text


async def test_a_results_offset_is_committed_only_once_it_is_stored(
    sqlite_url, traffic, chain, monkeypatch
):
    arrived, may_store, settings, serve = (
        asyncio.Event(),
        asyncio.Event(),
        kafka.settings,
        gateway.serve,
    )

    async def held_up(link, key, name, data):
        if name == "commit" and key.name == "w":
            arrived.set()
            await may_store.wait()
        return await serve(link, key, name, data)

    monkeypatch.setenv("PERDURE_KAFKA_PREFIX", "offsets")
    monkeypatch.setattr(kafka, "settings", lambda *a: settings(*a) | {"auto.commit.interval.ms": 5})
    monkeypatch.setattr(gateway, "serve", held_up)
    monkeypatch.setattr(carrier, "_REPLY_SECONDS", 30)
    async with own_server(sqlite_url, kafka_brokers()) as client:
        with closing(Topic("offsets.results", group="offsets.servers")) as results:
            try:
                run_id = await client.start_workflow(chain, {"text": ""})
                await arrived.wait()
                await eventually(results.committed)  # that of the claim
                for _ in range(20):
                    await asyncio.sleep(0.01)
                    assert results.committed() < results.size()
            finally:
                may_store.set()
            assert await client.get_workflow_result(run_id) == "012"
            await eventually(lambda: results.committed() == results.size())
