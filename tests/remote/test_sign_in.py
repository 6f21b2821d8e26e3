"""Signing in to Kafka. The mock cluster has no SASL, so a listener on loopback plays the broker's
part over TLS, as far as the first credentials that a client sends."""

import asyncio
import ssl
import struct
from base64 import urlsafe_b64decode
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from time import time

import pytest
from aiohttp import ClientSession
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from perdure import Client, InvalidInput, Worker
from perdure.server import create_app
from perdure.store.remote import kafka
from tests.support.api import local_server
from tests.support.waiting import eventually

ACCOUNTS = {
    "USERNAME": "the-server",
    "PASSWORD": "servers-password",
    "WORKER_USERNAME": "a-worker",
    "WORKER_PASSWORD": "workers-password",
}
AWS_SECRET = "made/up/secret"
HANDSHAKE, VERSIONS, AUTHENTICATE = 17, 18, 36


@pytest.fixture
def configure(monkeypatch, tmp_path):
    monkeypatch.setattr("perdure.server.bridge._ADMIN_SECONDS", 0.05)
    aws = {"ACCESS_KEY_ID": "AKIAMADEUP", "SECRET_ACCESS_KEY": AWS_SECRET}
    aws |= {"EC2_METADATA_DISABLED": "true", "SESSION_TOKEN": ""}
    aws |= {"CONFIG_FILE": f"{tmp_path}/none", "SHARED_CREDENTIALS_FILE": f"{tmp_path}/none"}
    for name, value in aws.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.delenv("AWS_PROFILE", raising=False)

    def configure(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"PERDURE_KAFKA_{name}", value)

    return configure


def certify(folder):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=broker")
    now, day = datetime.now(UTC), timedelta(days=1)
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    address = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    certificate, pem = (
        draft.add_extension(address, False).sign(key, hashes.SHA256()),
        serialization.Encoding.PEM,
    )
    (folder / "ca.pem").write_bytes(certificate.public_bytes(pem))
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (folder / "key.pem").write_bytes(key.private_bytes(pem, *plain))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "ca.pem", folder / "key.pem")
    return context


@pytest.fixture
async def broker(tmp_path, configure):
    """Its address, and the list of (mechanism, credentials) that it has been sent."""
    heard, spoken = [], [(3, 4), (HANDSHAKE, 1), (VERSIONS, 3), (AUTHENTICATE, 0)]

    async def talk(reader, writer):
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                request = await reader.readexactly(int.from_bytes(await reader.readexactly(4)))
                kind, _, number, skipped = struct.unpack_from(">hhih", request)
                body = request[10 + skipped :]
                if kind == VERSIONS:
                    rows = b"".join(struct.pack(">hhhb", key, 0, top, 0) for key, top in spoken)
                    answer = bytes([0, 0, len(spoken) + 1]) + rows + bytes(5)
                elif kind == HANDSHAKE:
                    mechanism, answer = body[2:].decode(), struct.pack(">hi", 0, 1) + body
                else:
                    heard.append((mechanism, body[4:].decode()))
                    break
                writer.write(struct.pack(">ii", len(answer) + 4, number) + answer)
        writer.transport.abort()

    listener = await asyncio.start_server(talk, "127.0.0.1", 0, ssl=certify(tmp_path))
    configure(CA_FILE=str(tmp_path / "ca.pem"))
    yield f"127.0.0.1:{listener.sockets[0].getsockname()[1]}", heard
    listener.close()


@asynccontextmanager
async def joined(database_url, brokers):
    """A server and a worker. Gives a function that asks the server with the worker's key."""
    async with Client(database_url) as client:
        keys = {role: await client.create_key(role, role) for role in ("worker", "client")}
    async with local_server(database_url, kafka=brokers) as url, ClientSession() as session:

        async def ask(call, role="worker"):
            headers = {"Authorization": f"Bearer {keys[role]}"}
            async with session.post(f"{url}/store/{call}", headers=headers) as answer:
                return answer.status, await answer.read()

        async with Worker(server_url=url, api_key=keys["worker"]):
            yield ask


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
async def test_server_and_worker_each_sign_in_as_themselves_over_tls(
    sqlite_url, broker, configure, mechanism, caplog
):
    configure(SASL=mechanism.lower(), **ACCOUNTS)
    address, heard = broker
    wanted = ["\0the-server\0servers-password", "\0a-worker\0workers-password"]
    if mechanism != "PLAIN":
        wanted = ["n=the-server,", "n=a-worker,"]
    async with joined(sqlite_url, address) as ask:
        await eventually(lambda: all(any(w in sent for _, sent in heard) for w in wanted))
        for_worker, for_client = (await ask("hello"))[1], (await ask("hello", "client"))[1]
    assert {used for used, _ in heard} == {mechanism}
    assert b"workers-password" in for_worker and b"servers-password" not in for_worker
    assert b"s-password" not in for_client and "s-password" not in caplog.text


@pytest.mark.parametrize("workers_sign", [False, True])
async def test_msk_gets_signed_tokens_and_the_secret_key_goes_nowhere(
    sqlite_url, broker, configure, monkeypatch, workers_sign
):
    configure(SASL="MSK", REGION="eu-west-1", WORKERS_SIGN=str(workers_sign))
    (address, heard), made, token_of = broker, [], kafka.Wire.__init__

    def noted(wire, config, topic, *rest):
        def ask(_):
            token, expiry = config["oauth_cb"](None)
            made.append((topic, token, expiry))
            return token, time() + 2  # so that it is soon asked again

        token_of(wire, config | {"oauth_cb": ask}, topic, *rest)

    def workers_tokens():
        return [(token, expiry) for topic, token, expiry in made if ".tasks." in topic]

    monkeypatch.setattr(kafka.Wire, "__init__", noted)
    async with joined(sqlite_url, address) as ask:
        await eventually(lambda: len({token for token, _ in workers_tokens()}) > 1)
        token, expiry = workers_tokens()[-1]
        await eventually(
            lambda: any(f"Bearer {t}" in s for t, _ in workers_tokens() for _, s in heard)
        )
        answers = [await ask("hello"), await ask("kafka_token"), await ask("kafka_token", "client")]
    assert {used for used, _ in heard} == {"OAUTHBEARER"}
    signed = urlsafe_b64decode(f"{token}==")
    assert b"kafka.eu-west-1.amazonaws.com" in signed and b"AKIAMADEUP" in signed
    assert 0 < expiry - time() <= 900
    assert [status for status, _ in answers] == [200, 422 if workers_sign else 200, 403]
    assert not any(AWS_SECRET.encode() in data for data in [signed, *(d for _, d in answers)])


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"SASL": "GSSAPI"}, "SASL must be"),
        ({"SASL": "MSK"}, "REGION"),
        ({"SASL": "PLAIN", "USERNAME": "u", "PASSWORD": "p"}, "WORKER_USERNAME"),
        (ACCOUNTS | {"SASL": "PLAIN", "WORKER_PASSWORD": "servers-password"}, "WORKER_PASSWORD"),
        ({"CA_FILE": "missing.pem"}, "CA_FILE"),
        ({"PREFIX": "two words"}, "PREFIX"),
    ],
)
def test_a_bad_setting_is_refused_by_name(sqlite_url, configure, settings, named):
    configure(**settings)
    with pytest.raises(InvalidInput, match=f"PERDURE_KAFKA_{named}"):
        create_app(sqlite_url, kafka="127.0.0.1:1")
