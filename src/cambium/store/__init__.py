"""Files that are written whole or not at all: versioned folders of JSON and tensors."""
