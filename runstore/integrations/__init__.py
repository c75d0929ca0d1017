"""Adapters for training frameworks, which record through the public interface alone."""
