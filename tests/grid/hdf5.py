"""HDF5 datasets that refer to other files, written with the C library that netCDF4 loads."""

from contextlib import contextmanager
from ctypes import CDLL, byref, c_float, c_int64, c_uint64
from math import nan, prod

from netCDF4 import _netCDF4

_library = CDLL(_netCDF4.__file__)
_H5P_DEFAULT, _H5F_ACC_RDWR = c_int64(0), 1


def _call_hdf5(function_name, *arguments):
    function = getattr(_library, function_name)
    if "create" in function_name.lower() or "open" in function_name:
        function.restype = c_int64  # hid_t
    result = function(*arguments)
    assert result >= 0, f"{function_name} failed"
    return c_int64(result)


@contextmanager
def _open_file(path):
    file = _call_hdf5("H5Fopen", bytes(path), _H5F_ACC_RDWR, _H5P_DEFAULT)
    try:
        yield file
    finally:
        _call_hdf5("H5Fclose", file)


@contextmanager
def _create_dataset(path, name, shape):
    """Yield the creation property list and the dataspace, then create the float32 dataset."""
    with _open_file(path) as file:
        space = _call_hdf5("H5Screate_simple", len(shape), (c_uint64 * len(shape))(*shape), None)
        properties = _call_hdf5(
            "H5Pcreate", c_int64.in_dll(_library, "H5P_CLS_DATASET_CREATE_ID_g")
        )
        yield properties, space
        float32 = c_int64.in_dll(_library, "H5T_IEEE_F32LE_g")
        _call_hdf5("H5Pset_fill_value", properties, float32, byref(c_float(nan)))
        arguments = file, name.encode(), float32, space, _H5P_DEFAULT, properties, _H5P_DEFAULT
        _call_hdf5("H5Dclose", _call_hdf5("H5Dcreate2", *arguments))


def add_external_link(path, name, target):
    with _open_file(path) as file:
        key = name.encode()
        _call_hdf5("H5Lcreate_external", bytes(target), key, file, key, _H5P_DEFAULT, _H5P_DEFAULT)


def add_external_storage(path, name, shape, target):
    with _create_dataset(path, name, shape) as (properties, _):
        _call_hdf5(
            "H5Pset_external", properties, bytes(target), c_int64(0), c_uint64(4 * prod(shape))
        )


def add_virtual_dataset(path, name, shape, target):
    with _create_dataset(path, name, shape) as (properties, space):
        _call_hdf5("H5Pset_virtual", properties, space, bytes(target), name.encode(), space)
