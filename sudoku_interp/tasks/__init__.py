"""The three tasks as token sequences, with their generators, splits and conditions."""
