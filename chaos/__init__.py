"""Real processes that move money under faults. `docs/guarantees.md` describes the run."""
