"""The real Preparer and Janitor on real folders, with stateful fakes for all that is outside."""
