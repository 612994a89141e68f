import json

import pytest


@pytest.mark.parametrize(
    ("name", "options", "psnr", "ssim"),
    [
        ("vdsr.pth", ("--scale", 2), 37.605, 0.9593),
        ("vdsr.pth", ("--scale", 3), 33.757, 0.9229),
        ("vdsr.pth", ("--scale", 4), 31.443, 0.8854),
        ("srcnn_x2.pth", (), 36.699, 0.9544),
    ],
)
def test_set5_scores_match_pytorch(public_data, cli, name, options, psnr, ssim):
    model = public_data / "checkpoints" / name
    report = json.loads(
        cli("eval", public_data / "Set5/HR", "--model", model, *options, "--json").stdout
    )
    assert report["psnr"] == pytest.approx(psnr, abs=0.005)
    assert report["ssim"] == pytest.approx(ssim, abs=0.0002)
