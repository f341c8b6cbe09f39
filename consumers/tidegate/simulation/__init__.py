"""Rehearses overload: the real engine against modelled dependencies, on a virtual clock."""
