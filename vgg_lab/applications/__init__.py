"""Applications of a trained model: perceptual loss, style transfer, DeepDream and Grad-CAM."""
