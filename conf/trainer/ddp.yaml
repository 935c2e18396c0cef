# Every GPU of the machine.
defaults: [auto, _self_]
devices: auto
strategy: ddp
