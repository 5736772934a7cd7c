"""The `encode` job. A pack is made in three steps: plan, run and commit."""
