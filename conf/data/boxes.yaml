# Images with boxes: Pascal VOC directories, or ImageNet's localisation data.
defaults: [base, _self_]
source: boxes
batch_size: 32
val_fraction: 0.2
resize_mode: auto
augment: {area: [0.6, 2.2], flip: auto}  # areas above 1 produce small objects
