"""From a claim to the changes that it needs. Pure: every refusal happens here."""
