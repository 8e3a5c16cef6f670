"""The ledger of admitted pods, and the decisions that change it. No I/O."""
