# Custom torch Datasets: +data.train._target_=my_module.MyDataset, and likewise val and test.
defaults: [base, _self_]
source: dataset
resize_mode: auto
