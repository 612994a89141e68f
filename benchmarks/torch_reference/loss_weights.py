"""The weights of Real-ESRGAN's published loss. jaxsr's job reads them without importing PyTorch."""

VGG_LAYER_WEIGHTS = {"conv1_2": 0.1, "conv2_2": 0.1, "conv3_4": 1.0, "conv4_4": 1.0, "conv5_4": 1.0}
GAN_WEIGHT = 0.1
