# Zhang et al., ECCV 2018, with BasicSR's Adam betas and EMA. Published on DIV2K.
extends: edsr_baseline_x4
model: {name: RCAN}
schedule: {halve_at: [200000, 400000, 600000, 800000]}
steps: 1000000
