"""Tables of images and labels: the formats that they come in, and what their columns mean."""
