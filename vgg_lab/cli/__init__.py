"""The command line: argument parsing, help and error reporting."""

COMMANDS = {
    "train": "train or fine-tune a model, resume a run, or sweep config values",
    "evaluate": "score a model or an ensemble with the paper's test protocols",
    "predict": "label images, or find the box in each",
    "export": "write a model as ONNX (also int8), torch.export or a torchvision state dict",
    "features": "write the activations of named layers, or the paper's descriptor",
    "report": "compare runs and sweeps",
    "summary": "print a model's layers and costs, without data",
    "check_data": "check a dataset for problems, and draw its augmentation",
    "explain": "draw a model's Grad-CAM heat maps and a layer's feature maps",
    "stylize": "transfer the style of one image to another",
    "dream": "amplify a layer's activations (DeepDream), or visualize a filter",
    "doctor": "check the devices against the CPU, and print what a bug report needs",
}
