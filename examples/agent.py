"""An agent that streams its answers, calls tools, and waits for its user for as long as it takes.

    python examples/agent.py CHAT_ID

Try "add 2 and 40". Leave with Ctrl-D and come back with the same id: the conversation is still
there. "bye" ends it. To use a real model, pass your own function to `agent_with`.
"""

import asyncio
import re
import sys
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

from perdure import (
    RetryPolicy,
    Status,
    SyncClient,
    Workflow,
    WorkflowContext,
    activity,
    current_activity,
    workflow,
)

MOST_TOOL_ROUNDS = 10


@dataclass
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass
class Message:
    role: str
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)


# Given the conversation, it yields pieces of text and the tools that it wants called.
Model = Callable[[list[Message]], AsyncIterator[str | ToolCall]]


@activity
def add(numbers: list[int]) -> int:
    return sum(numbers)


TOOLS = {"add": add}


async def use_tool(call: ToolCall) -> Message:
    """What goes wrong is told to the model, which may try something else."""
    try:
        return Message("tool", str(await TOOLS[call.name](**call.arguments)))
    except Exception as error:
        return Message("tool", f"{call.name} failed: {error!r}")


def agent_with(model: Model) -> Workflow[..., list[Message]]:
    @activity(retry_policy=RetryPolicy(max_retries=5, initial_delay=0.2), timeout=300)
    async def think(conversation: list[Message]) -> Message:
        reply = Message("assistant")
        async for piece in model(conversation):
            if isinstance(piece, ToolCall):
                reply.calls.append(piece)
            else:
                reply.text += piece
                current_activity().emit(piece)
        return reply

    @workflow
    async def chat(ctx: WorkflowContext) -> list[Message]:
        conversation: list[Message] = []
        while (said := await ctx.wait_for_signal("user", str)) != "bye":
            conversation.append(Message("user", said))
            for _ in range(MOST_TOOL_ROUNDS):
                conversation.append(reply := await think(conversation))
                if not reply.calls:
                    break
                conversation += await asyncio.gather(*map(use_tool, reply.calls))
            ctx.emit({"answered": said})
        return conversation

    return chat


async def offline_model(conversation: list[Message]) -> AsyncIterator[str | ToolCall]:
    last = conversation[-1]
    if last.role == "user" and (numbers := re.findall(r"-?\d+", last.text)):
        yield ToolCall("add", {"numbers": [int(number) for number in numbers]})
        return
    turns = sum(message.role == "user" for message in conversation)
    text = f"That makes {last.text}." if last.role == "tool" else f"That was message {turns}."
    for word in re.findall(r"\S+\s*", text):
        yield word


def show_answer(client: SyncClient, chat_id: str, cursor: int) -> int:
    """Prints one answer as it comes, and returns the cursor of its end."""
    for item in client.stream_workflow(chat_id, after=cursor):
        if item.step_id is None:  # the workflow's own item, which ends a turn
            print(flush=True)
            return item.cursor
        print(" [starting again]\n" if item.abandoned else item.value, end="", flush=True)
    sys.exit(f"The chat has stopped; see `perdure status {chat_id}`.")


def main(chat_id: str) -> None:
    chat = agent_with(offline_model)
    with SyncClient(auto_start_worker=True) as client:
        client.start_workflow(chat, run_id=chat_id)
        if client.get_workflow_status(chat_id).status is Status.SUCCESS:
            sys.exit("That chat has ended; choose another id.")
        cursor = 0
        for event in client.get_workflow_events(chat_id):
            if event.event_type == "signal_received":  # an earlier turn, perhaps unfinished
                cursor = show_answer(client, chat_id, cursor)
        for line in map(str.strip, sys.stdin):
            client.signal_workflow(chat_id, "user", line)
            if line == "bye":
                client.get_workflow_result(chat_id)
                return
            cursor = show_answer(client, chat_id, cursor)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "chat")
