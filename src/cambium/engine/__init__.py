"""What methods compute with: the engine, the trainer, batches, threads and processes."""
