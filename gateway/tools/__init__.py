"""Carrying an effect out."""
