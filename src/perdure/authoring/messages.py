"""Signals, updates and queries: how the outside reaches a run's code."""

import asyncio
import inspect
import logging
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar, overload

from msgspec import Raw

from perdure.authoring.signature import Signature
from perdure.core.execution import ContinueAsNew, Execution
from perdure.model import codec
from perdure.model.errors import InvalidInput, PerdureError, did_you_mean
from perdure.model.failure import Failure
from perdure.model.journal import TIMERS, Answered, Kind, Message, Rejected, UpdateRequested
from perdure.model.limits import check_name
from perdure.model.spelling import refuse_unknown_keys
from perdure.model.typed import fit

log = logging.getLogger("perdure")

F = TypeVar("F", bound=Callable[..., Any])
HandlerKind: TypeAlias = Literal["signal", "query", "update"]


class _Decorator:
    def __init__(self, kind: HandlerKind, doc: str) -> None:
        self._kind = kind
        self.__doc__ = doc

    @overload
    def __call__(self, method: F, /) -> F: ...
    @overload
    def __call__(self, /, *, name: str) -> Callable[[F], F]: ...
    def __call__(self, method: Any = None, /, *, name: str | None = None) -> Any:
        def mark(method: Any) -> Any:
            if not inspect.isfunction(method):
                raise InvalidInput(f"@{self._kind} goes on a method; a name is given as name=...")
            called = check_name(f"a {self._kind}'s name", name or method.__name__)
            method.__dict__["__perdure_handler__"] = self._kind, called
            return method

        return mark if method is None else mark(method)


signal = _Decorator("signal", "A method that receives a signal; the value is its one argument.")
query = _Decorator("query", "A method that reads the run's state. It cannot await.")
update = _Decorator("update", "A method that changes the run's state and answers the caller.")


class Handler(NamedTuple):
    attribute: str
    signature: Signature

    def arguments(self, value: Any) -> tuple[Any, ...]:
        """The value as the type of the method's parameter, if it has one."""
        signature = self.signature
        for name in signature.parameters:
            if value is None and name in signature.defaults:
                return ()
            return (fit(value, signature.hints[name], f"{signature.name}: {name}"),)
        if value is not None:
            raise InvalidInput(f"{signature.name} takes no value")
        return ()

    def check(self, value: Any) -> None:
        """For a value that is about to be sent. A stored one may have fields that are gone."""
        self.arguments(value)
        signature = self.signature
        for name in list(signature.parameters)[:1]:
            refuse_unknown_keys(value, signature.hints[name], f"{signature.name}: {name}")

    def call(self, instance: object, data: Raw) -> Any:
        value = codec.load(data, self.signature.argument_hint, strict=False)
        return getattr(instance, self.attribute)(*self.arguments(value))


Handlers: TypeAlias = dict[tuple[HandlerKind, str], Handler]
# Lets a client skip looking a run up when no class could have an opinion on its message.
handled_names: set[tuple[HandlerKind, str]] = set()


def handlers_of(cls: type) -> Handlers:
    found: Handlers = {}
    for base in reversed(cls.__mro__):
        for attribute, member in vars(base).items():
            if mark := getattr(member, "__dict__", {}).get("__perdure_handler__"):
                kind, name = mark
                method = getattr(cls, attribute)
                signature = Signature(method, f"{kind} {name!r}", 1)
                if len(signature.parameters.keys() - signature.defaults.keys()) > 1:
                    raise InvalidInput(f"{signature.name} must take one value at most")
                if kind == "query" and inspect.iscoroutinefunction(method):
                    raise InvalidInput(f"{signature.name} must be a plain def: it cannot await")
                found[kind, name] = Handler(attribute, signature)
    handled_names.update(found)
    return found


def find_handler(handlers: Handlers, kind: HandlerKind, name: str, workflow: str) -> Handler:
    if (kind, name) not in handlers:
        advice = did_you_mean(name, (known for of, known in handlers if of == kind))
        raise InvalidInput(f"{workflow} has no {kind} {name!r}.{advice}")
    return handlers[kind, name]


class Inbox:
    """A signal goes to its handler if it has one, and otherwise waits for `take`."""

    def __init__(self, execution: Execution, handlers: Handlers, instance: object) -> None:
        self._execution = execution
        self._handlers = handlers
        self._instance = instance
        # Under None are those that came too late for their handlers.
        self._unread: dict[str | None, deque[tuple[int, Message]]] = defaultdict(deque)
        self._received = 0
        self._running: set[asyncio.Task[None]] = set()
        self._closing = False
        for message in execution.early_messages:
            self.receive(message)

    def receive(self, message: Message) -> None:
        has_handler = type(message) is UpdateRequested or ("signal", message.name) in self._handlers
        if has_handler and not self._closing:
            task = self._execution.loop.create_task(self._handle(message))
            self._running.add(task)
            task.add_done_callback(self._running.discard)
        else:
            self._received += 1
            self._unread[None if has_handler else message.name].append((self._received, message))

    def unread(self) -> list[Message]:
        numbered = (item for messages in self._unread.values() for item in messages)
        return [message for _, message in sorted(numbered, key=lambda item: item[0])]

    async def take(self, name: str, hint: Any) -> Any:
        if ("signal", name) in self._handlers:
            raise PerdureError(f"the signal {name!r} goes to its @signal method; use wait_until")
        messages = self._unread[name]
        while True:
            # Taken only by code that is running, so a waiter that is cancelled loses nothing.
            while not messages:
                await self._execution.until(messages.__len__, f"the signal {name!r}")
            _, message = messages.popleft()
            try:
                return fit(codec.load(message.value, hint, strict=False), hint, f"signal {name!r}")
            except Exception as error:  # a class's own check may raise anything
                reject(self._execution, name, error)

    def ask(self, name: str, data: Raw) -> Any:
        handler = find_handler(self._handlers, "query", name, self._execution.name)
        return handler.call(self._instance, data)

    async def let_handlers_finish(self) -> None:
        """Those that are in the middle of steps. One that only waits is cancelled with the run.

        No new one begins, since what it changed could not reach the next generation's input.
        """
        execution, self._closing = self._execution, True

        def settled() -> bool:
            calls = [*execution.pending.values(), *execution.asked]
            working = (c for c in calls if not (c.done() or c.detached))
            return not self._running or all(c.kind in _WAITS for c in working)

        if self._running:
            await execution.until(settled, "its handlers")

    async def _handle(self, message: Message) -> None:
        execution = self._execution
        request_id = message.id if type(message) is UpdateRequested else None
        kind: HandlerKind = "signal" if request_id is None else "update"
        try:
            handler = find_handler(self._handlers, kind, message.name, execution.name)
            answer = handler.call(self._instance, message.value)
            if inspect.iscoroutine(answer) or asyncio.isfuture(answer):
                answer = await answer
            if request_id is not None:
                execution.record(Answered(execution.now, request_id, Raw(codec.dump(answer))))
        except (Exception, asyncio.CancelledError, ContinueAsNew) as caught:
            error: BaseException = caught
            if isinstance(caught, ContinueAsNew):
                error = PerdureError("continue_as_new must be called from run(), not a handler")
            elif not isinstance(caught, Exception):
                error = PerdureError(f"the run ended before its {kind} {message.name!r} did")
            if request_id is None:
                reject(execution, message.name, error)
            else:
                execution.record(Answered(execution.now, request_id, failure=Failure.of(error)))


_WAITS = TIMERS | {Kind.APPROVAL}


def reject(execution: Execution, name: str, error: BaseException) -> None:
    reason = execution.metadata.scrub(Failure.of(error).summary)
    execution.record(Rejected(execution.now, name, reason))
    if not execution.replaying:
        log.warning("run %s rejected %r: %s", execution.run_id, name, reason)
