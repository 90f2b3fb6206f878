"""Recipes, the training loop, evaluation and resumable runs."""
