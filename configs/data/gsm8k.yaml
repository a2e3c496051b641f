# Where `python examples/prepare_gsm8k.py data/gsm8k` writes GSM8K. Any files in verl's columns will do.
train_files: data/gsm8k/train.parquet
val_files: data/gsm8k/test.parquet
train_batch_size: 256
max_prompt_length: 512
max_response_length: 1024
filter_overlong_prompts: true
