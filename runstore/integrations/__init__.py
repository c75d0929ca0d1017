"""Adapters for training frameworks, built on the public interface alone."""
