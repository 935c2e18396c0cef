# scikit-learn's handwritten digits, upsampled from 8x8.
defaults: [base, _self_]
source: digits
val_fraction: 0.1
augment: {shift: 1}
