"""What each command does with its settings. These import torch, so they load only to run."""
