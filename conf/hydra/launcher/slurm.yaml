# A SLURM job for each run. Before its time limit, a run is saved, requeued and resumed.
defaults: [submitit_slurm, _self_]
gpus_per_node: ${trainer.devices}
tasks_per_node: ${trainer.devices}
nodes: ${trainer.num_nodes}
cpus_per_task: 8
timeout_min: 240
signal_delay_s: 300
max_num_timeout: 100
