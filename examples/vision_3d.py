"""Pictures, statistics, shapes, sound and tables, while a network learns to make a sphere."""

import torch
import trimesh
from matplotlib.figure import Figure
from torch import nn

import runstore

torch.manual_seed(0)
box = trimesh.creation.box().subdivide()
start = torch.tensor(box.vertices).float()
model = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

with runstore.init("shapes", id="sphere") as run:
    for step in range(1, 41):
        vertices = start + model(start)
        radii = vertices.norm(dim=1)
        loss = (radii - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log({"loss": loss, "centre": vertices.mean(0)}, step)
        if step % 20:
            continue

        distances, figure = torch.cdist(vertices, vertices), Figure()
        figure.subplots().plot(*zip(*run.history("loss"), strict=True))
        values = {
            "mesh": runstore.Mesh(vertices, box.faces, colors=start + 0.5),
            "points": runstore.PointCloud([start, vertices], colors=[255, 0, 0]),
            "distances": runstore.Image(distances, "between vertices", range=(0, 4)),
            "near": runstore.Image(distances.floor(), mask=True),
            "curve": figure,
            "stats": runstore.Stats({"vertices": vertices}, ["mean", "norm", "non_finite"]),
            "hum": runstore.Audio(torch.sin(torch.arange(800) * radii.mean()), 8000),
            "radii": runstore.Table({"vertex": range(len(radii)), "radius": radii}),
        }
        run.log(values | runstore.Histogram.of_module(model), step)
