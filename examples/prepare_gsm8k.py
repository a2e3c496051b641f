"""Write GSM8K as train.parquet and test.parquet in verl's columns, from the Hugging Face Hub or from local JSONL."""

import argparse
import sys
from pathlib import Path
from typing import Any

import huggingface_hub
import pyarrow
import pyarrow.parquet

from megaflow.data.files import Row, read_rows
from megaflow.errors import UserError

DATASET = "openai/gsm8k"
INSTRUCTION = 'Work it out step by step, then write "####" and the final number.'


def converted(row: Row, split: str, index: int) -> dict[str, Any]:
    question, answer = row.columns.get("question"), row.columns.get("answer")
    if not isinstance(question, str) or not isinstance(answer, str) or "####" not in answer:
        raise UserError(f"{row.origin}: a row needs a 'question', and an 'answer' that ends in '#### NUMBER'")
    return {
        "data_source": DATASET,
        "prompt": [{"role": "user", "content": f"{question} {INSTRUCTION}"}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": answer.rpartition("####")[2].strip().replace(",", "")},
        "extra_info": {"split": split, "index": index, "question": question, "answer": answer},
    }


def download(split: str) -> str:
    try:
        return huggingface_hub.hf_hub_download(DATASET, f"main/{split}-00000-of-00001.parquet", repo_type="dataset")
    except (OSError, ValueError) as error:
        raise UserError(
            f"cannot download {DATASET} ({str(error).splitlines()[0]}); give a copy with --source"
        ) from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the folder to write")
    parser.add_argument("--source", type=Path, help="a folder with train.jsonl and test.jsonl (default: the Hub)")
    parser.add_argument("--limit", type=int, help="keep only so many rows of each")
    arguments = parser.parse_args()
    if arguments.limit is not None and arguments.limit < 1:
        parser.error("--limit should be at least 1")
    for split in "train", "test":
        file = arguments.source / f"{split}.jsonl" if arguments.source else download(split)
        rows = [converted(row, split, index) for index, row in enumerate(read_rows("--source", file))][
            : arguments.limit
        ]
        arguments.output.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := arguments.output / f"{split}.parquet")
        print(f"wrote {len(rows)} rows to {path}")


if __name__ == "__main__":
    try:
        main()
    except (UserError, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(2)
