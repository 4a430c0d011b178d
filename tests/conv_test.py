"""The convolution ops against NumPy, which shares nothing with their kernels or their references."""

import itertools

import numpy as np
from harness import BF16, DEVICE, Case, load, main

RNG = np.random.default_rng(7)
LOW, HIGH = -(2**31), 2**31 - 1


def scene(voxels, side=8, batches=2):
    cells = RNG.choice(batches * side**3, voxels, replace=False)
    coords = np.stack(np.unravel_index(cells, (batches, side, side, side)), axis=1)
    return (coords - [0, 3, 3, 3]).astype(np.int32)


def neighbors(coords, out_coords=None, kernel=(3, 3, 3), stride=(1, 1, 1), dilation=(1, 1, 1)):
    def rows(array):
        return [[0, *row][-4:] for row in array.tolist()]

    index = {tuple(row): n for n, row in enumerate(rows(coords)) if row[0] >= 0}
    taps = list(
        itertools.product(*([(t - (k - 1) // 2) * d for t in range(k)] for k, d in zip(kernel, dilation, strict=True)))
    )
    found = [
        index.get((batch, *(p * s + o for p, s, o in zip(point, stride, tap, strict=True))), -1)
        for batch, *point in rows(coords if out_coords is None else out_coords)
        for tap in taps
    ]
    return np.array(found, np.int32).reshape(-1, len(taps))


def narrow(array, dtype):
    return (array.astype("<f4").view("<i4") >> 16).astype(BF16) if dtype == "bf16" else array.astype(dtype)


def widen(array):
    return ((array.astype("<i4") << 16).view("<f4") if array.dtype == BF16 else array).astype(np.float64)


def layer(dtype, n, m, ci, co, taps=27, bias=True):
    tensors = {
        "input": narrow(RNG.normal(size=(n, ci)), dtype),
        "weight": narrow(RNG.normal(size=(co, taps, ci)) / np.sqrt(taps * ci), dtype),
        "neighbor": np.where(RNG.random((m, taps)) < 0.3, RNG.integers(0, max(n, 1), (m, taps)), -1).astype(np.int32),
    }
    if n == 0:
        tensors["neighbor"][:] = -1
    return {**tensors, "bias": narrow(RNG.normal(size=co), dtype)} if bias else tensors


def forward(tensors):
    rows = np.pad(widen(tensors["input"]), ((0, 1), (0, 0)))[tensors["neighbor"]]
    return np.einsum("mvi,ovi->mo", rows, widen(tensors["weight"])) + widen(tensors.get("bias", np.zeros(1)))


class Neighbors(Case):
    def check(self, coords, out_coords=None, **geometry):
        settings = " ".join(f"{name}={'x'.join(map(str, value))}" for name, value in geometry.items())
        tensors = {"coords": coords} if out_coords is None else {"coords": coords, "out_coords": out_coords}
        got = self.run_op(f"conv.neighbors {settings}", **tensors)["neighbor"]
        np.testing.assert_array_equal(got, neighbors(coords, out_coords, **geometry), strict=True)

    def test_sizes(self):
        for voxels in 0, 1, 400:
            self.check(scene(voxels))

    def test_one_scene_with_a_lopsided_dilated_kernel(self):
        self.check(scene(200, batches=1)[:, 1:], kernel=(3, 1, 4), dilation=(2, 1, 3))

    def test_strided_with_outputs_of_another_width(self):
        coords = scene(200, batches=1)
        self.check(coords[:, 1:], np.unique(coords // 2, axis=0), kernel=(2, 2, 2), stride=(2, 2, 2))

    def test_padding_has_no_neighbours_and_may_repeat(self):
        coords = scene(300)
        coords[::3] = -1
        coords[1::9, 0] = -5
        self.check(coords)

    def test_coordinates_never_wrap(self):
        edges = [LOW, LOW + 1, -1, 0, 65536, 1 << 21, HIGH - 1, HIGH]
        coords = np.array([[HIGH, *point] for point in itertools.product(edges, repeat=3)], np.int32)
        self.check(coords)
        self.check(coords, coords, stride=(2, 2, 2))

    def test_a_repeated_voxel_is_refused(self):
        coords = scene(50)
        coords[[31, 40]] = coords[7]
        self.fails(2, "coords[31] repeats", *self.run_words("conv.neighbors", {"coords": coords}))


class Forward(Case):
    def check(self, tensors, tolerance, settings=""):
        got, wanted = self.run_op(f"conv.forward {settings}", **tensors)["output"], forward(tensors)
        self.assertEqual((got.dtype, got.shape), (tensors["input"].dtype, wanted.shape))
        self.assertLessEqual(np.linalg.norm(widen(got) - wanted), tolerance * np.linalg.norm(wanted))

    def test_dtypes(self):
        self.check(layer("f2", 150, 131, 32, 40), 3e-4)
        self.check(layer("bf16", 150, 131, 24, 16, bias=False), 2.5e-3)
        self.check(layer("f4", 150, 131, 16, 24), 5e-4, "tf32=true")
        self.check(layer("f4", 150, 131, 16, 24), 1e-6)

    def test_any_channel_and_tap_count(self):
        for ci, co, taps in (1, 1, 27), (3, 18, 125), (18, 5, 8), (4, 33, 343), (130, 2, 1):
            with self.subTest(ci=ci, co=co, taps=taps):
                self.check(layer("f2", 70, 67, ci, co, taps), 4e-4)

    def test_no_inputs_no_outputs_and_one_voxel(self):
        for n, m in (0, 0), (0, 5), (5, 0), (1, 1):
            self.check(layer("f4", n, m, 8, 8), 1e-6)

    def test_sums_are_rounded_once(self):
        """2048 and 26 ones: in f16, each of the ones alone would be lost."""
        tensors = {
            "input": np.array([[2048], [1]], "f2"),
            "weight": np.ones((1, 27, 1), "f2"),
            "neighbor": np.array([[0] + [1] * 26], np.int32),
        }
        self.assertEqual(self.run_op("conv.forward", **tensors)["output"][0, 0], 2074)

    def test_a_nan_reaches_only_the_rows_that_gather_it(self):
        tensors = layer("f2", 150, 131, 32, 40)
        tensors["input"][0] = np.nan
        got = self.run_op("conv.forward", **tensors)["output"]
        np.testing.assert_array_equal(np.isnan(got).any(axis=1), (tensors["neighbor"] == 0).any(axis=1))

    def test_an_index_out_of_range_is_refused(self):
        for index in 20, -2:
            tensors = layer("f4", 20, 20, 8, 8)
            tensors["neighbor"][3, 5] = index
            self.fails(2, f"neighbor[3,5] = {index} is out of range", *self.run_words("conv.forward", tensors))

    def test_a_second_process_gives_the_same_bits_and_does_no_work(self):
        tensors = layer("f2", 40, 40, 16, 16, taps=8)
        words = [*self.run_words("conv.forward", tensors), "--mode", "tune", "--budget", "0.5", "--db", "own.db"]
        first, bits = self.report(*words), self.out.read_bytes()
        second = self.report(*words, KILN_NVRTC="/nowhere", KILN_CXX="/nowhere", KILN_SIM_SEED="2")
        origins = ("reference", "reference") if DEVICE == "cpu" else ("tuned", "database")
        self.assertEqual((first["origin"], second["origin"]), origins)
        self.assertEqual((second["compiled"], second["timed"], second["config"]), (0, 0, first["config"]))
        self.assertEqual(self.out.read_bytes(), bits)
        np.testing.assert_allclose(load(self.out)["output"], forward(tensors), atol=4e-3)


main()
