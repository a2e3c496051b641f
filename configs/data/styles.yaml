# The same sums as in `addition`, answered tersely (preferred) or wordily: as examples, pairs and labelled rows.
train_files: ${recipes:}/data/addition/styles_train.jsonl
val_files: ${recipes:}/data/addition/styles_test.jsonl
train_batch_size: 8
max_length: 96
