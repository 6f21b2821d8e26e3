"""A turn is refused when it would overrule mail that has been acknowledged."""

from perdure import activity, current_activity, workflow
from perdure.model.writes import Outcome, Verdict
from perdure.store.sql.transitions import Transitions


async def test_a_step_keeps_the_output_that_rode_in_a_refused_turn(sqlite_client, monkeypatch):
    fence, refused, attempts = Transitions._refusal, [], []

    def refuses_once(row, turn):
        if turn.effects and turn.effects.chunks and (not refused or refused[0] is turn):
            refused.append(turn)
            return Verdict(Outcome.MAIL_FIRST)
        return fence(row, turn)

    @activity
    async def speak() -> None:
        attempts.append(current_activity().attempt)
        for word in "one", "two":
            current_activity().emit(word)

    @workflow
    async def speech() -> None:
        await speak()

    monkeypatch.setattr(Transitions, "_refusal", staticmethod(refuses_once))
    run_id = await sqlite_client.start_workflow(speech)

    assert [item.value async for item in sqlite_client.stream_workflow(run_id)] == ["one", "two"]
    assert refused
    assert attempts == [1]
