# Chen et al., ECCV 2022. Published on SIDD's pairs of noisy and clean photos:
# give the clean ones as data.train and the noisy ones as data.train_lr.
model: {name: NAFNet, preset: sidd-32}
data: {batch_size: 32, patch_size: 256, flip: false, rotate: false}
degradation: {name: Denoising, sigma: [0, 50]} # Not in the paper: for unpaired images.
loss: {psnr: 1}
optimizer: {name: adam, learning_rate: 1e-3, betas: [0.9, 0.9], clip_norm: 0.01}
schedule: {cosine_cycles: 1, final_learning_rate: 1e-7}
steps: 200000
ema: 0
