"""Admit, dispatch, settle, recover and change authority. Opens the transactions."""
