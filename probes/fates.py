"""Is a run's fate set by its first weights or by its data, and from which update can it be told?"""

#: Written before any run of probes/sweeps/fates.toml was trained.
PREDICTIONS = {
    "repeats": "Trained again, seed 5 passes 85% on held-out digits and seed 9 stays under 50%.",
    "weights": "The first weights explain more than half of the variance in held-out accuracy.",
    "early": "From update 1,000 on, the held-out twin difference ranks the runs as they end "
    "(Spearman's correlation is 0.7 or more).",
}
