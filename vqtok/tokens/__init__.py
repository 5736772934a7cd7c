"""Stored tokens: each format's reader beside its writer."""
