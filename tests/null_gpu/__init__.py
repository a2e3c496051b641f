"""Eight emulated H100s, for `launch/null-gpu.sh`. docs/null-gpu.md says what is real on them and what is not."""
