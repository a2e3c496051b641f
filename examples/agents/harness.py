"""A harness that knows nothing of megaflow. It answers a question, checks its answer, and prints the second one.

Train it with `rollout.agent.function=examples/agents/harness.py:solve`. The configured reward scores what it says.
"""

import asyncio
import os
import sys
from typing import Any

# A step can have thousands of episodes, and so many processes would not fit in memory.
_PROCESSES = asyncio.Semaphore(32)


def main(question: str) -> None:
    import openai

    client = openai.OpenAI()  # it reads OPENAI_BASE_URL and OPENAI_API_KEY

    def ask(text: str) -> str:
        messages: Any = [{"role": "user", "content": text}]
        return client.chat.completions.create(model="any", messages=messages).choices[0].message.content or ""

    draft = ask(question)
    print(ask(f"{question}\n\nA first attempt ended: {draft[-200:]}\nCheck it, and give the final answer."))


async def solve(task: Any, model: Any) -> None:
    """Run the harness above in a process of its own."""
    access = {"OPENAI_BASE_URL": model.base_url, "OPENAI_API_KEY": model.api_key}
    async with _PROCESSES:
        process = await asyncio.create_subprocess_exec(
            sys.executable, __file__, task.messages[-1]["content"], env=os.environ | access
        )
        try:
            if await process.wait():
                raise RuntimeError(f"the harness ended with status {process.returncode}")
        finally:
            if process.returncode is None:  # the episode has run out of time
                process.kill()


if __name__ == "__main__":
    main(sys.argv[1])
