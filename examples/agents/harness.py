"""A harness that knows nothing of megaflow. It answers a question, checks its answer, and prints the second one.

Train it with `rollout.agent.function=examples/agents/harness.py:solve`. The configured reward scores what it says.
"""

import asyncio
import os
import sys
from typing import Any

# A step can have thousands of episodes, and so many processes would not fit in memory.
_PROCESSES = asyncio.Semaphore(32)
NO_ANSWER = 3  # the harness's exit statuses
NO_CONNECTION = 4


def main(question: str) -> None:
    import openai

    client = openai.OpenAI()  # it reads OPENAI_BASE_URL and OPENAI_API_KEY

    def ask(text: str) -> str:
        messages: Any = [{"role": "user", "content": text}]
        return client.chat.completions.create(model="any", messages=messages).choices[0].message.content or ""

    try:
        draft = ask(question)
        answer = ask(f"{question}\n\nA first attempt ended: {draft[-200:]}\nCheck it, and give the final answer.")
    except openai.APIConnectionError:
        sys.exit(NO_CONNECTION)
    if not answer.strip():
        sys.exit(NO_ANSWER)
    print(answer)


async def solve(task: Any, model: Any) -> None:
    """Run the harness above in a process of its own, and say whose fault it is if that fails."""
    from megaflow.errors import InfrastructureError, PolicyError

    access = {"OPENAI_BASE_URL": model.base_url, "OPENAI_API_KEY": model.api_key}
    async with _PROCESSES:
        process = await asyncio.create_subprocess_exec(
            sys.executable, __file__, task.messages[-1]["content"], env=os.environ | access
        )
        try:
            status = await process.wait()
        finally:
            if process.returncode is None:  # the episode has run out of time
                process.kill()
    if status == NO_ANSWER:  # the episode ranks last, and the run goes on
        raise PolicyError("the model gave no final answer")
    if status == NO_CONNECTION:  # the episode is left out
        raise InfrastructureError("the harness could not reach the model")
    if status:  # the episode ranks last, and too many of these stop the run
        raise RuntimeError(f"the harness ended with status {status}")


if __name__ == "__main__":
    main(sys.argv[1])
