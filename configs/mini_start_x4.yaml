# The first of the three runs that produce the bundled models. See docs/shipped.md.
model: {name: MiniSR, scale: 4, channels: 64, blocks: 9}
data: {batch_size: 16, patch_size: 128, rescale: [1, 1, 0.9, 0.8, 0.7, 0.6]}
optimizer: {name: muon, learning_rate: 3e-3, weight_decay: 0.05}
schedule: {warmup_steps: 100, cosine_cycles: 1}
steps: 6000
ema: 0.99
val_every: 1000
save_every: 500
