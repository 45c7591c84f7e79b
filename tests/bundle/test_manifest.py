import json
import shutil

import pytest
from numpy.testing import assert_array_equal

import archc
from archc.bundle import Bundle
from tests.building import contents, python, tiny


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("original"))


@pytest.fixture
def bundle(original, tmp_path):
    return shutil.copytree(original, tmp_path / "moved [here] é")


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def edit_manifest(bundle, **changes):
    path = bundle / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_moved_bundle_runs(original, bundle):
    assert_array_equal(archc.load(bundle)([[1, 2]]), archc.load(original)([[1, 2]]))


def test_another_process_builds_the_same_bytes(original, tmp_path):
    code = "import archc; archc.build(*sys.argv[1:], target='onnx', verify=False)"
    python(code, original.with_name("tiny.arch"), tmp_path / "again", check=True)
    assert contents(tmp_path / "again") == contents(original)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: flip(folder / "model.onnx"), "model.onnx does not match its hash"),
        (lambda folder: (folder / "weights-00000.bin").write_bytes(b"x"), "weights-00000.bin has 1 bytes"),
        (lambda folder: (folder / "weights-00000.bin").unlink(), "weights-00000.bin is missing"),
        (lambda folder: (folder / "manifest.json").unlink(), "is not a bundle"),
        (lambda folder: (folder / "manifest.json").write_text('{"format": 1, "na'), "manifest.json is damaged"),
        (lambda folder: (folder / "manifest.json").write_text("[]"), "manifest.json is damaged"),
        (lambda folder: edit_manifest(folder, signature={}), "manifest.json is damaged"),
        (lambda folder: edit_manifest(folder, name="other"), "manifest.json is damaged"),
        (lambda folder: edit_manifest(folder, format=3), "has bundle format 3.*newer archc"),
    ],
)
def test_loading_refuses_damage(bundle, damage, message):
    damage(bundle)
    with pytest.raises(archc.ArchcError, match=message):
        archc.load(bundle)


def test_a_flipped_bit_in_the_weights_is_left_for_verify(bundle):
    flip(bundle / "weights-00000.bin")
    Bundle.open(bundle)
    with pytest.raises(archc.ArchcError, match=r"weights-00000\.bin does not match its hash"):
        archc.verify(bundle)
