"""Images and their labels: readers, the decoder, views, stages and named datasets."""
