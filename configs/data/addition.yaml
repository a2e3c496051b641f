# "What is A + B?" for A and B from 1 to 12: 112 to train on and 32 held out.
train_files: ${recipes:}/data/addition/train.jsonl
val_files: ${recipes:}/data/addition/test.jsonl
train_batch_size: 4
max_prompt_length: 64
max_response_length: 16
