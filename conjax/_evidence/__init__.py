"""Evidence maximisation."""
