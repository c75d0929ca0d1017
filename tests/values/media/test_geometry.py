import numpy as np
import pytest
import torch
import trimesh

from runstore import Mesh, PointCloud

BOX = trimesh.creation.box()
COLORS = np.random.default_rng(0).integers(0, 256, (8, 3), np.uint8)


@pytest.mark.parametrize("suffix", [".ply", ".glb"])
@pytest.mark.parametrize("colors", [None, COLORS])
def test_shapes_come_back_exactly_and_trimesh_opens_their_files(run, maybe_compact, suffix, colors):
    vertices = torch.tensor(BOX.vertices, dtype=torch.float32, requires_grad=True)
    floats = None if colors is None else colors / 255
    run.log(
        {"mesh": Mesh(vertices, BOX.faces, floats, "a box"), "cloud": PointCloud(vertices, colors)}
    )
    stored = maybe_compact().run("r")
    mesh, cloud = stored.load("mesh"), stored.load("cloud")
    assert (mesh.caption, mesh.vertices.dtype) == ("a box", np.float32)
    np.testing.assert_equal(
        [mesh.vertices, mesh.faces, mesh.colors], [BOX.vertices, BOX.faces, colors]
    )
    np.testing.assert_equal([cloud.points, cloud.colors], [BOX.vertices, colors])
    for key in ("mesh", "cloud"):
        stored.export_value(key, key + suffix)
        (opened,) = trimesh.load_scene(key + suffix, process=False).geometry.values()
        assert opened.vertices.tolist() == BOX.vertices.tolist()
        assert np.array_equal(getattr(opened, "faces", None), BOX.faces) == (key == "mesh")
        if colors is not None:
            assert opened.visual.vertex_colors[:, :3].tolist() == colors.tolist()


def test_trimesh_objects_and_lists_of_them_need_no_wrapper(run, store):
    red = trimesh.Trimesh(BOX.vertices + 2, BOX.faces, vertex_colors=[255, 0, 0, 255])
    cloud = trimesh.PointCloud(BOX.vertices, COLORS)
    run.log({"two": [BOX, red], "scene": trimesh.Scene([BOX, red]), "cloud": cloud})
    found = store.run("r").results()
    for key in ("two", "scene"):
        assert found[key].vertices[found[key].faces].tolist() == [
            *BOX.triangles.tolist(),
            *red.triangles.tolist(),
        ]
        assert found[key].colors[[0, 8]].tolist() == [[200, 200, 200, 255], [255, 0, 0, 255]]
    assert found["cloud"].colors[:, :3].tolist() == COLORS.tolist()


def test_objects_with_the_attributes_of_open3d():
    def foreign(name, **attributes):
        return type(name, (), {"__module__": "open3d.cpu.pybind.geometry", **attributes})()

    mesh = foreign(
        "TriangleMesh", vertices=BOX.vertices, triangles=BOX.faces, vertex_colors=COLORS / 255
    )
    cloud = foreign("PointCloud", points=BOX.vertices, colors=[])
    assert Mesh([mesh, mesh]).colors.tolist() == COLORS.tolist() * 2
    assert (
        PointCloud(cloud).colors,
        len(PointCloud(foreign("PointCloud", to_legacy=lambda _: cloud)).points),
    ) == (None, 8)


def test_batches_and_six_columns():
    assert Mesh(np.stack([BOX.vertices] * 2), BOX.faces).faces.max() == 15
    assert PointCloud(np.hstack([BOX.vertices, COLORS / 255])).colors.tolist() == COLORS.tolist()


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        ((BOX.vertices,), TypeError, "needs faces"),
        ((BOX.vertices.T, BOX.faces), ValueError, "N x 3"),
        ((BOX.vertices, BOX.faces + 1), ValueError, "index the 8 vertices"),
        ((BOX.vertices, BOX.faces / 1), ValueError, "M x 3 integers"),
        ((BOX.vertices, BOX.faces, COLORS[:5]), ValueError, "RGB for 8 points"),
        ((BOX.vertices, BOX.faces, COLORS / 100), ValueError, "floats from 0 to 1"),
    ],
)
def test_a_wrong_shape_is_named(arguments, kind, cause):
    with pytest.raises(kind, match=cause):
        Mesh(*arguments)


def test_points_among_meshes_cost_no_faces(run, store):
    both = [trimesh.PointCloud(np.eye(3)), BOX]
    run.log({"list": both, "scene": trimesh.Scene(both)})
    for mesh in store.run("r").results().values():
        assert (len(mesh.vertices), mesh.vertices[mesh.faces].tolist()) == (
            11,
            BOX.triangles.tolist(),
        )


def test_lines_are_refused_by_name(run):
    lines = trimesh.load_path(np.arange(12.0).reshape(2, 2, 3))
    for value in (lines, trimesh.Scene([BOX, lines])):
        with pytest.raises(TypeError, match=r"cannot log 'lines'.*Path3D"):
            run.log({"lines": value})


def test_whole_colours_may_come_as_floats():
    assert PointCloud(np.hstack([BOX.vertices, COLORS])).colors.tolist() == COLORS.tolist()
