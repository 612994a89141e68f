# The highest PSNR for a few minutes on a laptop: the default run, with Muon and more varied patches.
extends: default
data: {rescale: [1, 1, 0.9, 0.8, 0.7, 0.6]}
optimizer: {name: muon, learning_rate: 5e-3}
