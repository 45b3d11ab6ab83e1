"""Speed and memory, as ratios from one run. `python -m benchmarks [NAME ...]` prints them as Markdown."""
