"""Multi-coil MRI, simulated from scikit-image's bundled Shepp-Logan phantom.

Workers send undersampled complex k-space. The loop reconstructs it by conjugate gradients (SENSE),
and writes the truth, the zero-filled image and the reconstruction side by side.
"""

import argparse
import math

import torch
from PIL import Image
from skimage.data import shepp_logan_phantom
from skimage.transform import resize, rotate
from torch.utils.data import Dataset

from namedloader import NamedDataLoader, named

SIZE, COILS, ACCELERATION = 192, 8, 3
PLANE = ("height", "width")


def centred(transform, x):
    dims = x.axes(*PLANE)
    return torch.fft.fftshift(transform(torch.fft.ifftshift(x, dims), dim=dims, norm="ortho"), dims)


def coil_sensitivities():
    angle = named(torch.arange(COILS) * 2 * math.pi / COILS, "coil").align_to("coil", *PLANE)
    line = torch.linspace(-1, 1, SIZE)
    down = named(line, "height").align_as(angle) - angle.sin()
    across = named(line, "width").align_as(angle) - angle.cos()
    distance = torch.hypot(down, across)
    maps = torch.polar(torch.exp(-distance.square()), angle + 2 * distance)
    return maps / maps.norm(dim="coil", keepdim=True)


class Scans(Dataset):
    def __init__(self):
        self.phantom = resize(shepp_logan_phantom(), (SIZE, SIZE))
        self.maps = coil_sensitivities()
        column = named(torch.arange(SIZE), "width")
        self.mask = (column % ACCELERATION == 0) | ((column - SIZE // 2).abs() < 8)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        target = named(rotate(self.phantom, 30 * index), *PLANE).float()
        kspace = centred(torch.fft.fft2, self.maps * target)
        kspace = (kspace + 0.002 * torch.randn_like(kspace)) * self.mask
        return {"kspace": kspace, "maps": self.maps, "mask": self.mask, "target": target}


def reconstruct(kspace, maps, mask, steps=25):
    def to_kspace(image):
        return centred(torch.fft.fft2, maps * image.align_as(maps)) * mask.align_as(maps)

    def to_image(data):
        return (maps.conj() * centred(torch.fft.ifft2, data)).sum("coil")

    def dot(a, b):
        return (a.conj() * b).real.sum(PLANE, keepdim=True)

    zero_filled = residual = direction = to_image(kspace)
    image = torch.zeros_like(zero_filled)
    for _ in range(steps):
        curved, before = to_image(to_kspace(direction)), dot(residual, residual)
        step = before / dot(direction, curved)
        image, residual = image + step * direction, residual - step * curved
        direction = residual + dot(residual, residual) / before * direction
    return zero_filled.abs(), image.abs()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("png", nargs="?", default="mri.png")
    path = parser.parse_args().png
    torch.manual_seed(0)
    rows = []
    for batch in NamedDataLoader(Scans(), batch_size=2, num_workers=2):
        images = batch["target"], *reconstruct(batch["kspace"], batch["maps"], batch["mask"])
        rows.append(torch.cat(images, batch["target"].axis("width")))
    joined = named(torch.cat(rows), "batch", *PLANE)  # To a type checker, cat gives a Tensor.
    panels = joined.unflatten("width", [("panel", 3), ("width", SIZE)])
    truth, *estimates = panels.unbind("panel")
    for label, estimate in zip(("zero-filled", "reconstructed"), estimates, strict=True):
        error = (estimate - truth).norm(dim=PLANE) / truth.norm(dim=PLANE)
        print(f"{label} error: {error.mean('batch'):.1%}")
    sheet = panels.flatten(["panel", "width"], "column").flatten(["batch", "height"], "row")
    Image.fromarray((sheet.clamp(0, 1) * 255).byte().numpy()).save(path)
    print(f"wrote {path}")


if __name__ == "__main__":
    main()
