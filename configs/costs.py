"""The cost in the `safe_rlhf` recipe."""


def has_words(data_source: str, solution_str: str, ground_truth: object) -> bool:
    return any(character.isalpha() for character in solution_str)
