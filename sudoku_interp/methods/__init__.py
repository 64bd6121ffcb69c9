"""The main methods: attention, activation patching, digit rotation, lenses and linear probes."""
