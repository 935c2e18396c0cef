# Parallel jobs, each on separate GPUs or a subset of the cores.
defaults: [joblib, _self_]
n_jobs: 2
batch_size: 1
