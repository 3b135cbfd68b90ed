"""The sampling benchmark."""
