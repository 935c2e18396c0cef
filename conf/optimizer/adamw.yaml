_target_: torch.optim.AdamW
lr: 3.0e-4
eps: 1.0e-8
weight_decay: 0.05
