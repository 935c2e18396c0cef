# Shared by all commands: the output directories and the --help template.
hydra:
  run:
    dir: outputs/${oc.env:VGG_LAB_STAMP}_${hydra.job.name}_${folder_name:${hydra.job.override_dirname}}
  sweep:
    dir: outputs/${oc.env:VGG_LAB_STAMP}_sweep
    subdir: ${folder_name:${hydra.job.override_dirname}}
  output_subdir: null
  job:
    config:
      override_dirname:
        item_sep: +
        exclude_keys: [weights, data.root, images, content, style]
  callbacks:
    sweep:
      _target_: vgg_lab.launch.sweep.SweepWatcher
  help:
    footer: Add --cfg job to any command to print its config without running it.
    template: |
      ${hydra.help.header}
      Keys and their defaults:

      $CONFIG
      ${hydra.help.footer}
