"""Scans whose LAS header states feet."""

import struct

import laspy
import numpy as np
import pytest
from laspy.vlrs.vlrlist import VLRList

from lightning_pcaug import segment_files
from lightning_pcaug.data.readers import read_geometry
from lightning_pcaug.data.scenes.settings import ScenePreprocessing
from tests.scenes.helpers import build_data, fit_module, generate_tile, write_tiles

FOOT = 0.3048
DATUM = 'GEOGCS["NAD83",UNIT["degree",0.0174532925199433]]'


def build_wkt_record(text):
    return laspy.VLR("LASF_Projection", 2112, "", text.encode() + b"\0")


def build_geo_key_record(codes):
    keys = [struct.pack("<4H", key, 0, 1, code) for key, code in codes.items()]
    directory = struct.pack("<4H", 1, 1, 0, len(keys)) + b"".join(keys)
    return laspy.VLR("LASF_Projection", 34735, "", directory)


FEET_RECORD = build_wkt_record(f'PROJCS["Texas",{DATUM},UNIT["Foot_US",0.3048006096012192]]')


def write_scan(path, xyz, record, is_extended=False):
    header = laspy.LasHeader(version="1.4", point_format=6)
    header.scales = np.full(3, 1e-4)
    if is_extended:
        header.evlrs = VLRList([laspy.VLR("other", 1, "", b"data"), record])
    else:
        header.vlrs.append(record)
    data = laspy.LasData(header)
    data.xyz = xyz
    data.write(path)
    return path


@pytest.mark.parametrize(
    ("record", "expected_factors"),
    [
        (FEET_RECORD, [FOOT, FOOT, FOOT]),
        (build_wkt_record(f'PROJCS["Lambert (ft)",{DATUM},UNIT["metre",1]]'), [1, 1, 1]),
        (
            build_wkt_record(
                f'COMPD_CS["",PROJCS["UTM",{DATUM},UNIT["metre",1]],'
                'VERT_CS["NAVD88",UNIT["US survey foot",1.0]]]'
            ),
            [1, 1, FOOT],
        ),
        (
            build_wkt_record(
                'COMPOUNDCRS["",PROJCRS["",ELLIPSOID["",LENGTHUNIT["metre",1]],'
                'AXIS["x",east,LENGTHUNIT["foot",0.3048]]],VERTCRS["",LENGTHUNIT["metre",1]]]'
            ),
            [FOOT, FOOT, 1],
        ),
        (build_geo_key_record({3076: 9003}), [FOOT, FOOT, FOOT]),
        (build_geo_key_record({3076: 9001, 4099: 9002}), [1, 1, FOOT]),
        (build_geo_key_record({3072: 2154}), [1, 1, 1]),
    ],
)
@pytest.mark.parametrize(("suffix", "is_extended"), [("las", False), ("las", True), ("laz", True)])
def test_scenes_are_read_in_metres_unless_a_factor_is_given(
    tmp_path, record, expected_factors, suffix, is_extended
):
    xyz = 10 * generate_tile(count=50)[0]
    path = write_scan(tmp_path / f"scan.{suffix}", xyz, record, is_extended)
    for input_scale, factors in (None, expected_factors), ({"xyz": 1}, 1):
        selection = ScenePreprocessing(num_points=64, input_scale=input_scale).column_selection
        np.testing.assert_allclose(
            read_geometry(path, selection).vertices, xyz * factors, atol=1e-3
        )


def test_a_scan_in_feet_is_labelled_in_its_own_coordinates(tmp_path):
    module, _ = fit_module(build_data(write_tiles(tmp_path / "tiles"), features=[]))
    xyz, codes = generate_tile(5, size=40, count=8000)
    paths = (
        write_scan(tmp_path / "feet.las", xyz / FOOT, FEET_RECORD),
        write_scan(tmp_path / "metres.las", xyz, build_wkt_record("")),
    )
    in_feet, in_metres = segment_files(module, paths)
    np.testing.assert_array_equal(in_feet.parts, codes)
    assert np.abs(in_feet.confidence - in_metres.confidence).mean() < 0.005
    np.testing.assert_allclose(in_feet.points, xyz / FOOT, atol=1e-3)
