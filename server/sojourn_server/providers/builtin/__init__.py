"""The providers that [checks.NAME] and [evidence.NAME] sections set up."""
