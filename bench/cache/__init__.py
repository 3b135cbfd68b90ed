"""The embedding cache benchmark."""
