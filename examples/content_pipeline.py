"""Writes a post on each topic, in parallel, and has a person look at those that moderation flags.

    python examples/content_pipeline.py tides "miracle cures"

While it waits, in another terminal: `perdure approvals`, then `perdure approve RUN --reject`.
To use a real model, pass your own function to `pipeline_with`.
"""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from datetime import timedelta

from perdure import Client, RetryPolicy, Workflow, WorkflowContext, activity, workflow

# Takes an instruction and the text that it applies to.
Model = Callable[[str, str], Awaitable[str]]
WRITE = "Write a short post on this topic."
MODERATE = "Answer OK if this post is fit to publish, and otherwise say why not."


@dataclass
class Post:
    topic: str
    text: str
    cleared: bool
    reviewer: str | None = None


def pipeline_with(model: Model) -> Workflow[..., list[Post]]:
    @activity(retry_policy=RetryPolicy(max_retries=5), timeout=120)
    async def ask(instruction: str, text: str) -> str:
        return await model(instruction, text)

    @workflow(searchable=["topic"])
    async def post(ctx: WorkflowContext, topic: str) -> Post:
        text = await ask(WRITE, topic)
        verdict = await ask(MODERATE, text)
        if verdict.strip() == "OK":
            return Post(topic, text, cleared=True)
        decision = await ctx.wait_for_approval(
            "moderation", timedelta(days=1), message=f"{verdict}: {text}", assignee="editors"
        )
        return Post(topic, text, decision.approved, decision.by)

    @workflow
    async def campaign(topics: list[str]) -> list[Post]:
        # Each post is a child run, so one that waits for an editor holds up no other.
        return await asyncio.gather(*(post(topic) for topic in topics))

    return campaign


async def offline_model(instruction: str, text: str) -> str:
    if instruction == WRITE:
        return f"Five things to know about {text}."
    return "A health claim" if "cure" in text else "OK"


async def main(topics: list[str]) -> None:
    campaign = pipeline_with(offline_model)
    async with Client(auto_start_worker=True) as client:
        print("Flagged posts wait in `perdure approvals`.", file=sys.stderr)
        posts = await client.run_workflow(campaign, {"topics": topics})
    print(json.dumps([asdict(post) for post in posts], indent=2))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] or ["tides", "bees"]))
