"""Sites, interventions, and the one runner that every method uses."""
