# "Code of WORD?" after one worked example: 64 words to train on and 32 held out.
train_files: ${recipes:}/data/codes/train.jsonl
val_files: ${recipes:}/data/codes/test.jsonl
train_batch_size: 4
max_prompt_length: 96
max_response_length: 48
