"""Generate keras_files.zip: small models saved by Keras, and their outputs in Keras.

Requires Keras 3. The tests only read the archive, so they do not depend on Keras.
"""

import os
import tempfile
import zipfile
from pathlib import Path

import keras
import numpy as np
from keras import layers


def build_backbone():
    """Build a narrow VGG16 backbone with the layer names of keras.applications."""
    features = images = keras.Input((64, 64, 3))
    for block, conv_count in enumerate((2, 2, 3, 3, 3), start=1):
        for conv_number in range(1, conv_count + 1):
            initializers = {"kernel_initializer": "he_normal", "bias_initializer": "random_normal"}
            name = f"block{block}_conv{conv_number}"
            features = layers.Conv2D(
                4 + block // 2, 3, 1, "same", activation="relu", name=name, **initializers
            )(features)
        features = layers.MaxPooling2D(name=f"block{block}_pool")(features)
    return keras.Model(images, features, name="vgg16")


def iterate_models():
    base, frozen = build_backbone(), build_backbone()
    activations = layers.Flatten()(base.output)
    for name in ("fc1", "fc2"):
        activations = layers.Dense(8, activation="relu", name=name)(activations)
    yield "vgg16", keras.Model(base.input, layers.Dense(5)(activations))

    for layer in frozen.layers[:-4]:
        layer.trainable = False
    head = [layers.GlobalAveragePooling2D(), layers.Dropout(0.5), layers.Dense(1, "sigmoid")]
    yield "binary", keras.Sequential([keras.Input((64, 64, 3)), frozen, *head])

    model_layers = [keras.Input((64, 64, 3)), layers.Rescaling(1 / 127.5, -1), layers.RandomFlip()]
    for _ in range(3):
        model_layers += [
            layers.Conv2D(4, 3, padding="same", use_bias=False),
            layers.BatchNormalization(),
        ]
        model_layers += [layers.Activation("relu"), layers.MaxPooling2D()]
    model_layers += [layers.Flatten(), layers.Dense(8, "relu"), layers.BatchNormalization()]
    model = keras.Sequential([*model_layers, layers.Dense(3, "softmax")])
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.set_weights([0.5 * GENERATOR.random(w.shape) + 0.01 for w in layer.get_weights()])
    yield "rescaled", model


GENERATOR = np.random.default_rng(0)

if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    archive_path = Path(__file__).resolve().with_name("keras_files.zip")
    images = GENERATOR.integers(0, 256, (2, 8, 8, 3), np.uint8).repeat(8, 1).repeat(8, 2)
    pixels = images.astype(np.float32)
    inputs = {"binary": pixels / 255, "rescaled": pixels}
    inputs["vgg16"] = keras.applications.vgg16.preprocess_input(pixels.copy())
    with tempfile.TemporaryDirectory() as directory, zipfile.ZipFile(archive_path, "w") as archive:
        os.chdir(directory)
        outputs = {}
        for name, model in iterate_models():
            outputs[name] = np.asarray(model(inputs[name], training=False))
            model.save(f"{name}.h5")
            model.save(f"{name}.keras")
            model.save_weights(f"{name}.weights.h5")
        np.savez("expected.npz", images=images, **outputs)
        for name in sorted(os.listdir()):
            archive.write(name, compress_type=zipfile.ZIP_LZMA)
