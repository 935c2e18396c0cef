# The keys of every dataset. null takes the value from the weights, or the source's default.
source: null
root: null
batch_size: 128  # images per optimizer step, over all devices and accumulation steps
num_workers: null
gpu_decoding: false
val_fraction: 0.1  # of train, held out if the dataset has no val split
folds: null  # for cross-validation, instead of val_fraction: the number of folds
fold: null  # the index of the held-out fold, from 0
image_size: null  # the model's input size
resize: null  # the short side that evaluation images are resized to
resize_mode: null  # crop, stretch or pad; auto keeps the whole image
mean: null
std: null
white_level: null  # the value of white in 16-bit files, such as 4095; inferred by default
# For data=folder, where the layout is ambiguous. A column is a header name, or an index from 1.
image_column: null
label_column: null
split_column: null  # none: the table has no splits
image_folder: null  # the directory of a table's images, relative to the table
label_pattern: null  # a regular expression whose first group finds the label in an image's path
group_column: null  # images that share a value stay in one split; none: the table has no groups
group_pattern: null  # the same, from a regular expression's first group in an image's path
transforms: []  # custom transforms, each with a _target_; applied to each training crop
augment:
  scale: null  # the short side S, or [S_min, S_max] for the paper's jitter
  area: null  # without scale: random resized crops of [min, max] fraction of the area, or auto
  shift: 0  # pixels; auto is 2 for ten epochs, and 4 after them
  flip: false  # true, false, alternate, or auto to decide from the training images
  trivial: false  # TrivialAugment, for long runs
  color: 0.0  # PCA colour shift; the paper's is 0.1
  cutout: 0  # pixels
  mixup: 0.0
  cutmix: 0.0
  views: null  # a fixed number of augmented samples per image, so frozen layers can be cached
