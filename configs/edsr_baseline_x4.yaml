# Lim et al., CVPRW 2017, with BasicSR's Adam betas and EMA. Published on DIV2K.
model: {name: EDSR, preset: baseline, scale: 4}
data: {batch_size: 16, patch_size: 192}
loss: {l1: 1}
optimizer: {name: adam, learning_rate: 1e-4, betas: [0.9, 0.99]}
schedule: {halve_at: [200000]}
steps: 300000
ema: 0.999
