# The second run for the bundled model mini-clean. See docs/shipped.md.
# Give your run of mini_start_x4 as --finetune.source.
extends: mini_start_x4
data: {shuffle_channels: true, rescale: [1, 1, 0.93, 0.85, 0.77, 0.7, 0.62, 0.55, 0.5, 0.4]}
optimizer: {learning_rate: 1.2e-3}
schedule: {final_learning_rate: 4e-4}
ema: 0.999
steps: 2200
seed: 2
