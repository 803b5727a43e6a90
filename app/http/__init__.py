"""What every route shares: access, limits, errors, bodies and the launcher."""
