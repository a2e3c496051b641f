"""A reward that asks the run's judge which result a response gives, and compares that with the truth."""

from typing import Any

QUESTION = "Text: {}\nWhich result does the text give?"
EXAMPLES = {
    "3 + 4 = 7. If you have 3 apples": "7",
    "To add these numbers, we first": "none",
    "The answer to 9 + 6 is 15.": "15",
    "Let me think about that: 5 +": "none",
    "It makes 21": "21",
}
RESULTS = {str(number): str(number) for number in range(1000)} | {"none": None}


async def compute_score(data_source: str, solution_str: str, ground_truth: str, judge: Any) -> float:
    messages = []
    for text, result in EXAMPLES.items():
        messages += [{"role": "user", "content": QUESTION.format(text)}, {"role": "assistant", "content": result}]
    messages.append({"role": "user", "content": QUESTION.format(solution_str)})
    result = await judge.choose(messages, RESULTS, max_tokens=6)  # any other reply raises, and counts as an error
    return float(result == ground_truth)
