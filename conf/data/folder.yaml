# Local images: class directories, a table of labels, parquet or .npz files, or a zip or tar file.
defaults: [base, _self_]
source: folder
batch_size: 32
val_fraction: 0.2
resize_mode: auto
augment: {area: auto, flip: auto}
