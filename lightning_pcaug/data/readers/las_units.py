"""The length unit that the coordinate system of a LAS file states."""

import re
from typing import Any

import numpy as np

from lightning_pcaug.data.readers.las_records import EVLR_HEADER, list_records

# The US survey foot is two parts in a million longer, which does not matter within one scan.
_METRES_PER_FOOT = 0.3048
# GeoTIFF's ProjLinearUnitsGeoKey and VerticalUnitsGeoKey, and their codes for the two feet.
_HORIZONTAL_UNIT_KEY, _VERTICAL_UNIT_KEY = 3076, 4099
_FOOT_CODES = (9002, 9003)


def read_metres_per_unit(header: Any, data: np.ndarray) -> np.ndarray:
    """Return the `[3]` factors that convert x, y and z to metres, from a file's header and bytes.

    A factor is 1 unless the WKT or the GeoTIFF keys state feet. Without a vertical unit, z has the
    horizontal one. An EPSG code alone is not looked up.
    """
    records = _read_projection_records(header, data)
    wkt = "".join(record.string for record in records.get("WktCoordinateSystemVlr"))
    horizontal, vertical = _find_feet_in_wkt(wkt) if wkt else _find_feet_in_geo_keys(records)
    return np.where([horizontal, horizontal, vertical], _METRES_PER_FOOT, 1.0)


def _read_projection_records(header: Any, data: np.ndarray) -> Any:
    """Return a `VLRList` of the header's records, and of the EVLRs with a coordinate system.

    laspy would load every EVLR, and one may hold gigabytes of waveforms.
    """
    from laspy.vlrs.known import vlr_factory
    from laspy.vlrs.vlr import VLR
    from laspy.vlrs.vlrlist import VLRList

    records = VLRList(header.vlrs)
    for record in list_records(
        data, header.start_of_first_evlr, header.number_of_evlrs, EVLR_HEADER
    ):
        user_id, record_id = record.key
        if user_id == b"LASF_Projection":
            payload = data[record.start + EVLR_HEADER.size : record.end].tobytes()
            records.append(vlr_factory(VLR(user_id.decode(), record_id, "", payload)))
    return records


def _find_feet_in_wkt(wkt: str) -> tuple[bool, bool]:
    """Return whether the horizontal and the vertical unit are feet."""
    horizontal_text = re.split(r"VERT_?CR?S\s*\[", wkt)[0]
    return _is_last_unit_foot(horizontal_text), _is_last_unit_foot(wkt)


def _is_last_unit_foot(wkt: str) -> bool:
    """A system's own unit follows those of its datum and its projection parameters."""
    # The name decides, because some writers store UNIT["US survey foot",1.0].
    names = re.findall(r'UNIT\s*\[\s*"([^"]*)"', wkt)
    return bool(names and re.search("foot|feet|ft", names[-1], re.IGNORECASE))


def _find_feet_in_geo_keys(records: Any) -> tuple[bool, bool]:
    """Return whether the horizontal and the vertical unit are feet."""
    directories = records.get("GeoKeyDirectoryVlr")
    codes = {key.id: key.value_offset for record in directories for key in record.geo_keys}
    horizontal_code = codes.get(_HORIZONTAL_UNIT_KEY)
    vertical_code = codes.get(_VERTICAL_UNIT_KEY) or horizontal_code
    return horizontal_code in _FOOT_CODES, vertical_code in _FOOT_CODES
